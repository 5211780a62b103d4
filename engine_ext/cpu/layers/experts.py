"""Routed experts on snug's CPU kernel, in INT4 or as the checkpoint has them."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG, FusedMoEConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from engine_ext.cpu.layers.lora import CpuLoraExperts
from quant_methods.experts.int4 import Int4Experts, beyond_plain_silu
from quant_methods.kernels.experts.cpu import experts
from quant_methods.kernels.int4 import Int4
from quant_methods.kernels.linear.cpu_int4 import Panels, to_panels
from quant_methods.kernels.simd.vectors import LANES


class OnCpuKernel:
    moe: FusedMoEConfig
    kernel_name = "snug's CPU kernel"

    def weights(self, layer: RoutedExperts) -> tuple[Any, Any]:
        return layer.w13_weight, layer.w2_weight

    def prepare(self, layer: RoutedExperts) -> None:
        moe = self.moe
        unsupported = beyond_plain_silu(moe) | {
            "fully sharded LoRA": moe.is_lora_enabled and get_current_vllm_config().lora_config.fully_sharded_loras,
            "router weights on their input": layer.apply_router_weight_on_input,
            f"sizes that {LANES} does not divide": moe.hidden_dim % LANES
            or moe.intermediate_size_per_partition % LANES,
        }
        for feature, present in unsupported.items():
            if present:
                raise ValueError(f"snug's CPU kernel does not run experts with {feature}; serve this model on a GPU.")
        if moe.is_lora_enabled:
            self.moe_quant_config = plain = FUSED_MOE_UNQUANTIZED_CONFIG
            self.moe_kernel = make_moe_kernel(
                plain, moe, CpuLoraExperts, experts_kwargs={"weights": self.weights(layer)}
            )

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        return None

    def apply(
        self,
        layer: RoutedExperts,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        return experts(x, topk_weights, topk_ids, *self.weights(layer), layer.expert_map)


class CpuInt4Experts(OnCpuKernel, Int4Experts):
    def install(self, layer: RoutedExperts, w13: Int4, w2: Int4) -> None:
        self.replace_weights(layer, to_panels(w13), to_panels(w2))
        self.prepare(layer)

    def weights(self, layer: RoutedExperts) -> tuple[Panels, Panels]:
        return Panels(layer.w13_weight, layer.w13_weight_scale), Panels(layer.w2_weight, layer.w2_weight_scale)


class CpuKeptExperts(OnCpuKernel, UnquantizedFusedMoEMethod):
    def __init__(self, moe: FusedMoEConfig) -> None:
        FusedMoEMethodBase.__init__(self, moe)  # Not super(): it looks for kernels that the CUDA wheel lacks.
        self.unquantized_backend = UnquantizedMoeBackend.OOT

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        self.prepare(layer)
