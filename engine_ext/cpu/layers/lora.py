"""LoRA on the CPU's experts. vLLM adapts only a modular kernel, so they become one when LoRA is on."""

from itertools import pairwise
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin

from quant_methods.experts.activation import activation_of
from quant_methods.experts.modular import SummingExperts
from quant_methods.kernels.experts.cpu import Projection, Weights, experts
from quant_methods.kernels.simd.vectors import Array


class CpuLoraExperts(LoRAExpertsMixin, SummingExperts):
    """It runs on the weights that it is built with, because vLLM would pass `apply` only a part of them."""

    def __init__(
        self, moe_config: FusedMoEConfig, quant_config: FusedMoEQuantConfig, w13: Weights, w2: Weights
    ) -> None:
        super().__init__(moe_config, quant_config)
        self.w13 = w13
        self.w2 = w2

    def moe_problem_size(self, a1: torch.Tensor, w1: Any, w2: Any, topk_ids: torch.Tensor) -> tuple[int, ...]:
        """vLLM's own cannot read the shape of INT4 panels. The width of `w1` only sizes workspaces, so it is 0 here."""
        num_experts = len(w1)
        num_tokens, hidden_size = a1.shape
        topk = topk_ids.shape[1]
        return num_experts, num_tokens, 0, hidden_size, topk

    def workspace_shapes(self, M: int, N: int, K: int, *others: Any) -> tuple[tuple[int, ...], ...]:
        """Two empty workspaces, since the kernel has its own scratch memory, and the output of M tokens."""
        return (0,), (0,), (M, K)

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        expert_map: torch.Tensor | None,
        **others: Any,
    ) -> None:
        layer = (self.w13, self.w2, expert_map, activation_of(self.moe_config))
        output.copy_(experts(hidden_states, topk_weights, topk_ids, *layer, add_lora=self._add_lora))

    def _add_lora(
        self, projection: Projection, row_tokens: Array, row_starts: Array, inputs: torch.Tensor, out: torch.Tensor
    ) -> None:
        """The rows of `inputs` and of `out` are sorted by expert, and each expert's begin at its `row_starts`."""
        context = self._lora_context
        row_adapters = context.punica_wrapper.token_lora_indices[row_tokens]  # -1 for a token that has none.
        for expert, (first_row, end_row) in enumerate(pairwise(row_starts.tolist())):
            if first_row == end_row:
                continue
            adapters = row_adapters[first_row:end_row]
            for adapter in adapters.unique().tolist():
                if adapter >= 0 and context.adapter_enabled[adapter]:
                    rows = first_row + (adapters == adapter).nonzero()[:, 0]
                    self._add_adapter(projection, adapter, expert, rows, inputs, out)

    def _add_adapter(
        self,
        projection: Projection,
        adapter: int,
        expert: int,
        rows: torch.Tensor,
        inputs: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        """out[rows] += inputs[rows] @ A.T @ B.T. The gate and the up projection may each have an A and a B."""
        context = self._lora_context
        if projection == "w13":
            a_stacks = context.w13_lora_a_stacked
            b_stacks = context.w13_lora_b_stacked
        else:
            a_stacks = context.w2_lora_a_stacked
            b_stacks = context.w2_lora_b_stacked
        out_slices = out.chunk(len(b_stacks), 1)
        for a_stack, b_stack, out_slice in zip(a_stacks, b_stacks, out_slices, strict=True):
            a = _factor(a_stack, adapter, expert)
            b = _factor(b_stack, adapter, expert)
            out_slice[rows] += inputs[rows] @ a.T @ b.T


def _factor(stack: torch.Tensor, adapter: int, expert: int) -> torch.Tensor:
    """One matrix of a stack, which is [adapters, experts, ...], or [adapters, 1, ...] if all the experts share it."""
    return stack[adapter, expert % stack.shape[1]].float()
