"""Which of vLLM's cache groups the guard covers, and what their queries read."""

from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    CircularBufferManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

from attention_backends.guard.findings import MAX_POSITIONS
from attention_backends.guard.geometry import Geometry


def guarded_groups(config: VllmConfig, cache: KVCacheConfig, cp_rank: int = 0) -> dict[int, Geometry]:
    """By the group's index in vLLM's list."""
    geometries = {}
    for index, group in enumerate(cache.kv_cache_groups):
        geometry = _geometry_of(group)
        if geometry is None:
            continue
        if not geometry.is_recurrent and group.dcp_sharded:
            geometry = geometry._replace(
                cp_size=config.parallel_config.decode_context_parallel_size,
                cp_rank=cp_rank,
                cp_interleave=config.parallel_config.cp_kv_cache_interleave_size,
            )
        geometries[index] = geometry
    return geometries


def _geometry_of(group: KVCacheGroup) -> Geometry | None:
    """Only these exact managers are covered: their subclasses drop, move or leave out blocks by rules of their own."""
    params = group.manager_config.params
    if group.manager_cls is MambaManager:
        return Geometry(group.block_size, state_blocks=1 + params.num_speculative_blocks)
    if group.manager_cls is CircularBufferManager:  # A ring is one block that a request rewrites, as a state is.
        return Geometry(MAX_POSITIONS, state_blocks=1)
    if not (group.uses_slot_mapping and group.prefix_cacheable):
        return None
    if group.manager_cls is FullAttentionManager:
        return Geometry(group.block_size)
    if group.manager_cls is SlidingWindowManager:
        return Geometry(group.block_size, window=params.sliding_window)
    if group.manager_cls is ChunkedLocalAttentionManager:
        return Geometry(group.block_size, chunk=params.attention_chunk_size)
    return None
