"""A 4-bit layer's two caches, as vLLM is to allocate them. Their blocks have the same bytes, and come from one pool."""

from dataclasses import replace

import torch
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup, KVCacheLayerConfig, KVCacheSpec, KVQuantMode

from attention_backends.kernels.int4.layout import RECENT_TOKENS, SLOTS_PER_FP16_ROW, RowShape

RECENT_SUFFIX = ".recent"  # After a layer's name, it names the layer of its recent cache.


def row_shape_of(spec: AttentionSpec) -> RowShape:
    """MLA's spec has only the sum of its two sizes. The latent's is a power of two, and the larger."""
    if spec.head_size_v:
        return RowShape(spec.head_size)
    latent_size = 1 << (spec.head_size.bit_length() - 1)
    return RowShape(latent_size, spec.head_size - latent_size)


def packed_spec(spec: AttentionSpec) -> AttentionSpec:
    """From the layer's spec in any format."""
    slot_bytes = row_shape_of(spec).slot_bytes
    return replace(spec, dtype=torch.uint8, kv_quant_mode=KVQuantMode.CUSTOM, state_content_bytes=slot_bytes)


def recent_config(packed: AttentionSpec) -> KVCacheLayerConfig:
    spec = replace(
        packed,
        block_size=packed.block_size // SLOTS_PER_FP16_ROW,
        dtype=torch.float16,
        kv_quant_mode=KVQuantMode.NONE,
        state_content_bytes=None,
        page_size_padded=packed.page_size_bytes,
    )
    return SlidingWindowManager.layer_config(spec, sliding_window=RECENT_TOKENS)


def is_recent_group(group: KVCacheGroup) -> bool:
    return any(name.endswith(RECENT_SUFFIX) for name in group.layer_names)


def is_packed(spec: KVCacheSpec) -> bool:
    """Another plugin's format may be a custom one too."""
    is_custom = isinstance(spec, AttentionSpec) and spec.kv_quant_mode is KVQuantMode.CUSTOM
    return is_custom and spec == packed_spec(spec)
