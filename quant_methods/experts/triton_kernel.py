"""INT4 experts on snug's Triton kernels, as one of vLLM's modular kernels."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import make_wna16_moe_quant_config
from vllm.model_executor.utils import replace_parameter

from quant_methods.experts.activation import activation_of
from quant_methods.experts.int4 import Int4Experts
from quant_methods.experts.modular import SummingExperts
from quant_methods.kernels.experts import cuda
from quant_methods.kernels.experts.form import Biases
from quant_methods.kernels.int4 import Int4
from quant_methods.kernels.linear.cuda_int4 import CudaPanels, to_panels
from quant_methods.kernels.tuning.tiles import gpu_of


def shape_of(moe: FusedMoEConfig, group_size: int) -> str:
    """The name of these experts in the tables of tiles."""
    return cuda.shape_name(moe.hidden_dim, moe.intermediate_size_per_partition, group_size)


def obstacle_to_triton(moe: FusedMoEConfig) -> str | None:
    """Why snug's Triton kernels cannot run these experts, or None if they can."""
    if moe.moe_backend != "auto":
        return f"--moe-backend asks for {moe.moe_backend}"
    _, reason = SnugExperts.is_supported_config(SnugExperts, moe, None, None, moe.activation_format)
    return reason


class TritonInt4Experts(Int4Experts):
    """Runs on snug's Triton kernels. The base class's `apply` calls `moe_kernel`, which calls `SnugExperts.apply`."""

    kernel_name = "snug's Triton kernel"

    def install(self, layer: RoutedExperts, w13: Int4, w2: Int4) -> None:
        row_order = cuda.w13_row_order(w13.packed.shape[1], activation_of(self.moe), w13.packed.device)
        self.replace_weights(layer, to_panels(w13, row_order), to_panels(w2))
        if self.moe.has_bias:
            replace_parameter(layer, "w13_bias", layer.w13_bias[:, row_order])
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        self.moe_kernel = make_moe_kernel(self.moe_quant_config, self.moe, SnugExperts, layer._expert_routing_tables())

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> FusedMoEQuantConfig:
        biases = {"w1_bias": layer.w13_bias, "w2_bias": layer.w2_bias} if self.moe.has_bias else {}
        scales = (layer.w13_weight_scale, layer.w2_weight_scale)
        return make_wna16_moe_quant_config(*scales, self.group_size, num_bits=4, **biases)


class SnugExperts(SummingExperts):
    """The modular kernel. Its `w1` and `w2` are the packed words of `CudaPanels`, with a row for each panel."""

    def __init__(self, moe_config: FusedMoEConfig, quant_config: FusedMoEQuantConfig) -> None:
        super().__init__(moe_config, quant_config)
        _, group_size = self.block_shape
        self.tiers = cuda.tilings(gpu_of(self.w1_scale.device), shape_of(moe_config, group_size))
        self.uncompiled_tilings = list(self.tiers.tiles)
        self.form = activation_of(moe_config)

    def workspace_shapes(
        self,
        M: int,
        N: int,
        K: int,
        topk: int,
        global_num_experts: int,
        local_num_experts: int,
        expert_tokens_meta: Any,
        activation: MoEActivation,
    ) -> tuple[tuple[int, ...], ...]:
        """The shapes of two workspaces and of the output, for M tokens, N panels of `w1` and a hidden size of K.

        The first workspace may be the output's memory, so both of the kernels' buffers are in the second.
        """
        intermediate_size = N * cuda.outputs_of_a_panel(self.form)
        return (0,), (M * topk * (intermediate_size + K),), (M, K)

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        activation: MoEActivation,
        global_num_experts: int,
        expert_map: torch.Tensor | None,
        a1q_scale: torch.Tensor | None,
        a2_scale: torch.Tensor | None,
        workspace13: torch.Tensor,
        workspace2: torch.Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> None:
        if len(hidden_states) == 0:
            return
        if apply_router_weight_on_input:  # vLLM has applied them already.
            topk_weights = torch.ones_like(topk_weights)
        w13_panels = CudaPanels(w1, self.w1_scale)
        w2_panels = CudaPanels(w2, self.w2_scale)
        num_assignments = topk_ids.numel()
        intermediate_size = w1.shape[1] * cuda.outputs_of_a_panel(self.form)
        activated, expert_outputs = workspace2.tensor_split([num_assignments * intermediate_size])

        biases = Biases(self.w1_bias, self.w2_bias) if self.moe_config.has_bias else None
        buffers = (output, activated, expert_outputs)

        def run(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, tiling: cuda.Tiling) -> None:
            cuda.experts(x, weights, ids, w13_panels, w2_panels, expert_map, tiling, *buffers, self.form, biases)

        # The first call is the warm-up's. It runs one token with every tiling, so no request waits for the compiler.
        while self.uncompiled_tilings:
            run(hidden_states[:1], topk_weights[:1], topk_ids[:1], self.uncompiled_tilings.pop())
        run(hidden_states, topk_weights, topk_ids, self.tiers.at(num_assignments / global_num_experts))
