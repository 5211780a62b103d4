"""Checksums follow their blocks into vLLM's simple CPU offload and back, so a block that returns different is caught."""

from collections.abc import Iterable
from typing import Any

import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.simple_kv_offload.metadata import SimpleCPUOffloadMetadata
from vllm.v1.simple_kv_offload.worker import SimpleCPUOffloadWorker

from engine_ext.guard.messages import Load
from engine_ext.guard.worker.inspector import Inspector


def offloaded_blocks(connector: Any, cache: KVCacheConfig) -> int:
    """The size of a store that checksums can follow, or 0. A replayed prefix is rewritten, perhaps while it is stored."""
    if not isinstance(store := getattr(connector, "worker_handler", None), SimpleCPUOffloadWorker):
        return 0
    return 0 if any(group.prefix_replay_tokens for group in cache.kv_cache_groups) else store.num_cpu_blocks


class OffloadedChecksums:
    def __init__(self, inspector: Inspector, offloaded_blocks: int) -> None:
        self.groups, self.checksums = inspector.groups, inspector.checksums
        self.stored = self.checksums.new_zeros(offloaded_blocks)

    def follow(self, moves: SimpleCPUOffloadMetadata, loads: Iterable[Load]) -> None:
        """Call it after the step's own seals. A block is verified once its load has ended and it is published."""
        _move(self.checksums, self.stored, zip(moves.store_gpu_blocks, moves.store_cpu_blocks, strict=True))
        # A load may end inside a block that was stored full, which the request then fills in its own way.
        ends = ((load, *divmod(load.start + len(load.tokens), self.groups[load.group].span)) for load in loads)
        unfinished = {load.blocks[index] for load, index, offset in ends if offset}
        loaded = zip(moves.load_cpu_blocks, moves.load_gpu_blocks, strict=True)
        _move(self.stored, self.checksums, (pair for pair in loaded if pair[1] not in unfinished))


def _move(source: torch.Tensor, target: torch.Tensor, pairs: Iterable[tuple[int, int]]) -> None:
    if columns := list(zip(*pairs, strict=True)):
        read, written = async_tensor_h2d(columns, source.device, torch.int64)
        target.index_copy_(0, written, source.index_select(0, read))
