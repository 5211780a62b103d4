"""The layer that owns an attention layer's recent cache.

To vLLM it is a layer with a sliding window. So vLLM allocates its blocks, finds them in the prefix cache, frees them
and sends them, and the guard checks them, as for any other.
"""

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.kv_cache_interface import KVCacheLayerConfig

from attention_backends.int4.backends import Int4Impl, RecentBackend
from attention_backends.int4.specs import RECENT_SUFFIX, packed_spec, recent_config
from quant_methods.formats import int4_cache_refusal


class RecentTokens(torch.nn.Module, AttentionLayerBase):
    """It is no part of the model, and computes nothing."""

    def __init__(self, owner_name: str) -> None:
        super().__init__()
        self.owner_name = owner_name
        self.kv_cache = torch.tensor([])

    def get_attn_backend(self) -> type[AttentionBackend]:
        return RecentBackend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        owner = vllm_config.compilation_config.static_forward_context[self.owner_name]
        return recent_config(packed_spec(owner.get_kv_cache_config(vllm_config).spec))


def add_recent_layers(config: VllmConfig) -> None:
    """Gives one to each attention layer that has none yet. A drafter's must come as it loads, or vLLM misses them."""
    layers = config.compilation_config.static_forward_context
    owners = {
        name: layer
        for name, layer in layers.items()
        if isinstance(layer, AttentionLayerBase) and not isinstance(layer, RecentTokens)
    }
    for name, owner in owners.items():
        # A subclass may write its cache by a kernel of its own.
        if type(owner) not in (Attention, MLAAttention) or not isinstance(owner.impl, Int4Impl):
            raise ValueError(int4_cache_refusal(f"layers of the kind {type(owner).__name__}"))
        if owner.kv_sharing_target_layer_name is not None:
            raise ValueError(int4_cache_refusal("layers that share their cache"))
        owner.impl.recent_name = name + RECENT_SUFFIX
        layers.setdefault(owner.impl.recent_name, RecentTokens(name))

    # vLLM would pad the smaller blocks to the size of the larger, or keep every token in the recent cache.
    if len({(owner.num_kv_heads, owner.impl.row_shape) for owner in owners.values()}) > 1:
        raise ValueError(int4_cache_refusal("a drafter or a layer whose key heads differ from the others'"))
