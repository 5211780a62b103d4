"""Keeps only this rank's share of the experts that wait to be rounded.

vLLM holds each tensor of the checkpoint until its layer is complete. That costs nothing for a file that is mapped into
memory, but some loaders read every tensor whole into every rank's GPU.
"""

from types import MethodType
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import materialize_layer


def sharding_loader(layer: RoutedExperts) -> Any:
    """The loader is a bound method, because vLLM's record of any other callable would keep the layer alive."""
    return MethodType(_weight_loader, layer)


def _weight_loader(layer: RoutedExperts, param: Any, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """vLLM queues each tensor, and then calls this on a meta parameter, only to count what the tensor will fill.

    A tensor on the GPU is taken off that queue again, and this rank's share of it is copied to a real parameter now.
    """
    info = get_layerwise_info(layer)
    if loaded_weight.is_cuda and info.loaded_weights:
        param_name, queued_call = info.loaded_weights[-1]
        if queued_call.arguments["loaded_weight"] is loaded_weight:
            info.loaded_weights.pop()
            materialize_layer(layer, info)
            param = getattr(layer, param_name)
    return layer.weight_loader(param, loaded_weight, *args, **kwargs)


_weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]  # Some models look for this mark.
