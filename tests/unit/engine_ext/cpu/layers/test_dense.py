import torch
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

from engine_ext.cpu.layers.dense import _rotary_forward

from rig.tolerances import assert_close


class Backwards(RotaryEmbedding):
    def forward_native(self, positions, query, key=None):
        return super().forward_native(9 - positions, query, key)


def test_rotary_variant_with_its_own_arithmetic_keeps_it():
    torch.manual_seed(0)
    arguments = torch.arange(4), torch.randn(4, 64).bfloat16(), torch.randn(4, 64).bfloat16()
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
        layer = Backwards(32, 32, 16, 100.0, True, torch.bfloat16)
    for found, expected in zip(_rotary_forward(layer, *arguments), layer.forward_native(*arguments), strict=True):
        assert_close(found, expected)
