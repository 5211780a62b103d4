"""Checksums follow their blocks into vLLM's simple CPU offload and back, so one that returns different is caught."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.simple_cpu_offload_connector import SimpleCPUOffloadConnector
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.simple_kv_offload.metadata import SimpleCPUOffloadMetadata

from engine_ext.guard.messages import Load
from engine_ext.guard.worker.inspector import Inspector


def num_offloaded_blocks(connector: Any, cache: KVCacheConfig) -> int:
    """The size of the connector's store, if checksums can follow blocks into it. Otherwise 0."""
    if not isinstance(connector, SimpleCPUOffloadConnector) or connector.worker_handler is None:
        return 0
    if any(group.prefix_replay_tokens for group in cache.kv_cache_groups):
        return 0  # A replayed prefix is rewritten, perhaps while it is being stored.
    return connector.worker_handler.num_cpu_blocks


class OffloadedChecksums:
    def __init__(self, inspector: Inspector, num_blocks: int) -> None:
        self._groups = inspector.groups
        self._of_cache = inspector.records.checksums
        self._of_store = self._of_cache.new_zeros(num_blocks)

    def follow(self, moves: SimpleCPUOffloadMetadata, loads: Iterable[Load]) -> None:
        """Call it after the step's own seals. A block is verified once its load has ended and it is published."""
        stored = list(zip(moves.store_gpu_blocks, moves.store_cpu_blocks, strict=True))
        _copy(self._of_cache, self._of_store, stored)

        partly_loaded = self._partly_loaded(loads)
        loaded = zip(moves.load_cpu_blocks, moves.load_gpu_blocks, strict=True)
        wholly_loaded = [(source, target) for source, target in loaded if target not in partly_loaded]
        _copy(self._of_store, self._of_cache, wholly_loaded)

    def _partly_loaded(self, loads: Iterable[Load]) -> set[int]:
        """A load may end inside a block that was stored full, which the request then fills in its own way."""
        block_ids = set()
        for load in loads:
            block_index, offset = divmod(load.end, self._groups[load.group].span)
            if offset:
                block_ids.add(load.block_ids[block_index])
        return block_ids


def _copy(source: torch.Tensor, target: torch.Tensor, moves: Sequence[tuple[int, int]]) -> None:
    """Each move is an index in the source and one in the target."""
    if not moves:
        return
    source_indices, target_indices = async_tensor_h2d(list(zip(*moves, strict=True)), source.device, torch.int64)
    target.index_copy_(0, target_indices, source.index_select(0, source_indices))
