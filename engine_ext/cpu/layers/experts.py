"""Routed experts on snug's CPU kernel, in INT4 or unquantized. Those in FP8 are in `fp8`."""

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
from quant_methods.experts.activation import SUPPORTED, activation_of, biases_of
from quant_methods.experts.int4 import Int4Experts
from quant_methods.kernels.experts.cpu import Weights, experts
from quant_methods.kernels.int4 import Int4
from quant_methods.kernels.linear.cpu_int4 import CpuPanels, to_panels
from quant_methods.kernels.simd.vectors import LANES


class OnCpuKernel:
    """A mixin that runs one of vLLM's MoE methods on the kernel. The method calls `prepare` once it has its weights."""

    moe: FusedMoEConfig
    kernel_name = "snug's CPU kernel"

    def weights(self, layer: RoutedExperts) -> tuple[Weights, Weights]:
        """w13 and w2, as the kernel takes them."""
        return layer.w13_weight, layer.w2_weight

    def prepare(self, layer: RoutedExperts) -> None:
        if features := _unsupported_features(self.moe, layer):
            raise ValueError(f"snug's CPU kernel does not run experts with {features[0]}; serve this model on a GPU.")
        self.activation = activation_of(self.moe)
        if self.moe.is_lora_enabled:
            w13, w2 = self.weights(layer)
            # vLLM need not know how the weights are quantized, because only the kernel reads them.
            self.moe_quant_config = FUSED_MOE_UNQUANTIZED_CONFIG
            self.moe_kernel = make_moe_kernel(
                self.moe_quant_config, self.moe, CpuLoraExperts, experts_kwargs={"w13": w13, "w2": w2}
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
        w13, w2 = self.weights(layer)
        if layer.apply_router_weight_on_input:  # Each token has one expert.
            x = x * topk_weights.to(x.dtype)
            topk_weights = torch.ones_like(topk_weights)
        return experts(x, topk_weights, topk_ids, w13, w2, layer.expert_map, self.activation, biases_of(layer))


def _unsupported_features(moe: FusedMoEConfig, layer: RoutedExperts) -> list[str]:
    features = []
    if moe.activation not in SUPPORTED:
        features.append(f"the {moe.activation.value} activation")
    if moe.is_lora_enabled and (moe.has_bias or layer.apply_router_weight_on_input):
        features.append("LoRA beside biases, or beside router weights on their input")
    if moe.is_lora_enabled and get_current_vllm_config().lora_config.fully_sharded_loras:
        features.append("fully sharded LoRA")
    if layer.apply_router_weight_on_input and moe.experts_per_token > 1:
        features.append("several router weights on their input")
    if moe.hidden_dim % LANES or moe.intermediate_size_per_partition % LANES:
        features.append(f"sizes that {LANES} does not divide")
    return features


class CpuInt4Experts(OnCpuKernel, Int4Experts):
    def install(self, layer: RoutedExperts, w13: Int4, w2: Int4) -> None:
        self.replace_weights(layer, to_panels(w13), to_panels(w2))
        self.prepare(layer)

    def weights(self, layer: RoutedExperts) -> tuple[CpuPanels, CpuPanels]:
        return CpuPanels(layer.w13_weight, layer.w13_weight_scale), CpuPanels(layer.w2_weight, layer.w2_weight_scale)


class CpuKeptExperts(OnCpuKernel, UnquantizedFusedMoEMethod):
    """Unquantized experts. `dense.install` puts this class in the place of its base, with or without the flag."""

    def __init__(self, moe: FusedMoEConfig) -> None:
        # This skips the base's constructor, which looks for CPU kernels that vLLM's CUDA wheel lacks.
        FusedMoEMethodBase.__init__(self, moe)
        self.unquantized_backend = UnquantizedMoeBackend.OOT

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        self.prepare(layer)
