"""The names of a loaded model's kernels, as the start-up message, the info metric and the tables have them."""

from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.attention import ChunkedLocalAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe import RoutedExperts

from quant_methods.experts.int4 import int4_kernel_name, own_method


class Kernels(NamedTuple):
    experts: list[str]  # Those of the INT4 layers. If there is none, the methods of the others.
    attention: list[str]

    def row(self) -> dict[str, str]:
        return {"experts": " and ".join(self.experts) or "none", "attention": " and ".join(self.attention) or "none"}


def backend_name(layer: Any) -> str:
    """A chunked layer's backend is a subclass, which vLLM makes, of the one that was chosen."""
    backend = layer.get_attn_backend()
    return (backend.__base__ if isinstance(layer, ChunkedLocalAttention) else backend).__name__


def kernels_of(model: torch.nn.Module) -> Kernels:
    expert_layers = [layer for layer in model.modules() if isinstance(layer, RoutedExperts)]
    int4_kernels = {name for layer in expert_layers if (name := int4_kernel_name(layer))}
    experts = int4_kernels or {type(own_method(layer)).__name__ for layer in expert_layers}
    attention = {backend_name(layer) for layer in model.modules() if isinstance(layer, AttentionLayerBase)}
    return Kernels(sorted(experts), sorted(attention))
