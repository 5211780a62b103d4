"""Which of vLLM's cache groups the guard covers, and what their queries read."""

from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import KVCacheConfig

from attention_backends.guard.tags.reference import Geometry

# Exact types: their subclasses drop, move or leave out blocks by rules of their own.
_COVERED = (FullAttentionManager, SlidingWindowManager, ChunkedLocalAttentionManager)


def guarded_groups(config: VllmConfig, cache: KVCacheConfig, cp_rank: int = 0) -> dict[int, Geometry]:
    parallel, geometries = config.parallel_config, {}
    for index, group in enumerate(cache.kv_cache_groups):
        params = group.manager_config.params
        if group.manager_cls is MambaManager:
            geometries[index] = Geometry(group.block_size, states=1 + params.num_speculative_blocks)
        elif group.manager_cls in _COVERED and group.uses_slot_mapping and group.prefix_cacheable:
            reach = getattr(params, "sliding_window", 0), getattr(params, "attention_chunk_size", 0)
            shards = parallel.decode_context_parallel_size, cp_rank, parallel.cp_kv_cache_interleave_size
            geometries[index] = Geometry(group.block_size, *reach, *(shards if group.dcp_sharded else ()))
    return geometries
