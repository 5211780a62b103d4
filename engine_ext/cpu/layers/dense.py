"""Puts snug's CPU kernels under vLLM's unquantized layers: norms, rotary embeddings, linear layers and MoE."""

from typing import Any

import torch
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers import utils, vocab_parallel_embedding
from vllm.model_executor.layers.fused_moe.router import cpu_router
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

from engine_ext.cpu.kernels.norm.cpu import rms_norm
from engine_ext.cpu.kernels.rope.cpu import rotate
from engine_ext.cpu.kernels.routing.cpu import softmax_topk
from engine_ext.cpu.layers.experts import CpuKeptExperts
from quant_methods.kernels.linear.cpu import linear
from quant_methods.kernels.simd.vectors import LANES


class CpuRMSNorm(RMSNorm):
    def forward_cpu(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        if self.variance_size_override is not None or self.hidden_size % LANES:
            return self.forward_native(x, residual)
        if residual is None:
            return rms_norm(x, self.weight, self.variance_epsilon)
        residual = x + residual
        return rms_norm(residual, self.weight, self.variance_epsilon), residual


def _rotary_forward(
    self: RotaryEmbedding, positions: torch.Tensor, query: torch.Tensor, key: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    # A variant that overrides the arithmetic, such as FoPE, must keep its own.
    is_plain = type(self).forward_native is RotaryEmbedding.forward_native
    if key is None or not is_plain or not self.is_neox_style or self.rotary_dim % (2 * LANES):
        return self.forward_native(positions, query, key)
    positions = positions.contiguous()
    query = rotate(query, positions, self.cos_sin_cache, self.head_size)
    key = rotate(key, positions, self.cos_sin_cache, self.head_size)
    return query, key


def _choose_gemm(layer: Any, remove_weight: bool) -> None:
    """In vLLM, this picks one of its own CPU kernels, and may repack the weight. Ours reads the weight in place."""
    layer.cpu_linear = linear


def install() -> None:
    CustomOp.register_oot(CpuRMSNorm, name="RMSNorm")
    CustomOp.register_oot(CpuKeptExperts, name="UnquantizedFusedMoEMethod")
    RotaryEmbedding.forward_cpu = _rotary_forward  # On the class, so that every scaled variant inherits it.
    cpu_router._softmax_topk = softmax_topk
    utils.dispatch_cpu_unquantized_gemm = _choose_gemm
    vocab_parallel_embedding.dispatch_cpu_unquantized_gemm = _choose_gemm  # That module has imported it by name.
