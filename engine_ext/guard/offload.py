"""Checksums follow their pages into vLLM's simple CPU offload and back, so a page that returns different is caught."""

from typing import Any

import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.simple_kv_offload.metadata import SimpleCPUOffloadMetadata
from vllm.v1.simple_kv_offload.worker import SimpleCPUOffloadWorker


def offloaded_pages(connector: Any, cache: KVCacheConfig) -> int:
    """The size of a store that digests can follow, or 0. A replayed prefix is rewritten, perhaps while it is stored."""
    if not isinstance(store := getattr(connector, "worker_handler", None), SimpleCPUOffloadWorker):
        return 0
    return 0 if any(group.prefix_replay_tokens for group in cache.kv_cache_groups) else store.num_cpu_blocks


class OffloadedDigests:
    def __init__(self, digests: torch.Tensor, offloaded_pages: int) -> None:
        self.digests, self.stored = digests, digests.new_zeros(offloaded_pages)

    def follow(self, moves: SimpleCPUOffloadMetadata) -> None:
        """Call it after the step's own seals. A loaded page is verified once its load has ended and it is published."""
        for source, sources, target, targets in (
            (self.digests, moves.store_gpu_blocks, self.stored, moves.store_cpu_blocks),
            (self.stored, moves.load_cpu_blocks, self.digests, moves.load_gpu_blocks),
        ):
            if sources:
                read, written = async_tensor_h2d([sources, targets], source.device, torch.int64)
                target.index_copy_(0, written, source.index_select(0, read))
