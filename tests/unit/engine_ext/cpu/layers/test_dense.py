import torch
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

from engine_ext.cpu.layers.dense import _rotary_forward
from engine_ext.tuning.cases.tolerances import assert_close


class Backwards(RotaryEmbedding):
    def forward_native(self, positions, query, key=None):
        return super().forward_native(9 - positions, query, key)


def test_rotary_variant_with_its_own_arithmetic_keeps_it():
    torch.manual_seed(0)
    positions = torch.arange(4)
    query = torch.randn(4, 64).bfloat16()
    key = torch.randn(4, 64).bfloat16()
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
        layer = Backwards(32, 32, 16, 100.0, True, torch.bfloat16)

    found_query, found_key = _rotary_forward(layer, positions, query, key)

    expected_query, expected_key = layer.forward_native(positions, query, key)
    assert_close(found_query, expected_query)
    assert_close(found_key, expected_key)
