"""LoRA on the CPU's experts. vLLM adapts only a modular kernel, so they become one when LoRA is on."""

from itertools import pairwise
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin

from quant_methods.experts.modular import SummingExperts
from quant_methods.kernels.experts.cpu import Weights, experts
from quant_methods.kernels.simd.vectors import Array


class CpuLoraExperts(LoRAExpertsMixin, SummingExperts):
    def __init__(self, moe_config: Any, quant_config: Any, weights: tuple[Weights, Weights]) -> None:
        super().__init__(moe_config, quant_config)
        self.weights = weights

    def moe_problem_size(self, a1: torch.Tensor, w1: Any, w2: Any, topk_ids: torch.Tensor) -> tuple[int, ...]:
        return len(w1), len(a1), 0, a1.shape[1], topk_ids.shape[1]

    def workspace_shapes(self, M: int, N: int, K: int, *others: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)

    def _adapt(self, name: str, tokens: Array, starts: Array, x: torch.Tensor, out: torch.Tensor) -> None:
        context = self._lora_context
        downs, ups = (getattr(context, f"{name}_lora_{factor}_stacked") for factor in "ab")
        adapters = context.punica_wrapper.token_lora_indices[tokens]
        for expert, (start, end) in enumerate(pairwise(starts.tolist())):
            for adapter in adapters[start:end].unique().tolist() if start < end else ():
                if adapter >= 0 and context.adapter_enabled[adapter]:
                    rows = start + (adapters[start:end] == adapter).nonzero()[:, 0]
                    for down, up, part in zip(downs, ups, out.chunk(len(ups), 1), strict=True):
                        # A factor that all experts share is stored once.
                        a, b = (factor[adapter, expert % factor.shape[1]].float() for factor in (down, up))
                        part[rows] += x[rows] @ a.T @ b.T

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        expert_map: torch.Tensor | None,
        **others: Any,
    ) -> None:
        output.copy_(experts(hidden_states, topk_weights, topk_ids, *self.weights, expert_map, self._adapt))
