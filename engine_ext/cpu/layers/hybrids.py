"""Puts snug's CPU kernel under vLLM's Mamba 2 and gated delta layers."""

from typing import Any

import torch
from torch.nn import functional
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

from engine_ext.cpu.kernels.recurrence import cpu
from engine_ext.cpu.layers.recurrent import OnCpuRecurrence


class CpuMamba2(OnCpuRecurrence, MambaMixer2):
    def conv_ssm_forward(self, projected_states: torch.Tensor, output: torch.Tensor) -> None:
        """Mamba's C is the query, its B the key and its x the value. The step size is the strength."""
        sequences = self.sequences()
        if sequences is None:
            output.zero_()
            return
        sizes = [self.tped_conv_size, self.tped_dt_size]
        mixed, step = projected_states[:, -sum(sizes) :].split(sizes, -1)  # Any gate comes before them.
        x, b, c = self.split_hidden_states_B_C_fn(self.convolve(mixed, sequences))
        x = x.unflatten(1, (-1, self.head_dim))
        b, c = (part.unflatten(1, (-1, self.ssm_state_size)) for part in (b, c))
        step = functional.softplus(step.float() + self.dt_bias)
        decay = (step * self.A).exp()[..., None]
        out = cpu.scan(c, b, x, decay, step, self.kv_cache[1], sequences, has_delta_rule=False)
        output.copy_(out.addcmul_(x, self.D[:, None]).flatten(1))


class CpuGatedDelta(OnCpuRecurrence, QwenGatedDeltaNetAttention):
    pass


def _gated_delta_core(
    mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: torch.Tensor, layer_name: LayerNameType
) -> None:
    """vLLM makes a torch operation of this, with these names. `core_attn_out` starts as zeros."""
    layer: Any = get_forward_context().no_compile_layers[_resolve_layer_name(layer_name)]
    sequences = layer.sequences()
    if sequences is not None:
        log_decay = -layer.A_log.float().exp() * functional.softplus(a.float() + layer.dt_bias)
        core_attn_out.copy_(layer.apply_delta_rule(mixed_qkv, log_decay[..., None], b.float().sigmoid(), sequences))


def install() -> None:
    """It must run before the model is built, and once."""
    PluggableLayer.register_oot(CpuMamba2, name="MambaMixer2")
    PluggableLayer.register_oot(CpuGatedDelta, name="QwenGatedDeltaNetAttention")
    gdn_attention.cpu_gdn_attention_core = _gated_delta_core
