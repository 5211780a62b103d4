"""Follows blocks into an offloading connector's store and back, by reading the orders that it sends its workers.

A slot is one block's place in the store. The workers keep a sum of the bytes that went into each, and this keeps the
label. So a block that returns changed breaks the rule `checksum`, and the wrong block breaks `prefix`.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from vllm.utils.math_utils import cdiv
from vllm.v1.request import Request

from attention_backends.guard.geometry import NULL_BLOCK
from engine_ext.guard.connectors import OFFLOADING, is_kind, leaf_connectors, leaf_metadata
from engine_ext.guard.messages import NO_STORE_SLOT
from engine_ext.guard.scheduler.holding import Holding
from engine_ext.guard.scheduler.ledger import UNPUBLISHED, Ledger, label_of

_Move = tuple[int, int]  # A block's id, and its slot.
# The label of a slot that was filled from the null block. vLLM stores whole chunks, even where a window has left part
# of one behind, and may load that part for a request whose window starts earlier.
_PLACEHOLDER = 1


class _Moves(NamedTuple):
    loads: Iterable[_Move]
    stores: Iterable[_Move]
    early_stores: Iterable[_Move] = ()  # Of blocks that this very step reuses. They are copied before it runs.


def _simple_moves(orders: Any) -> _Moves:
    loads = zip(orders.load_gpu_blocks, orders.load_cpu_blocks, strict=True)
    return _Moves(loads, stores=zip(orders.store_gpu_blocks, orders.store_cpu_blocks, strict=True))


def _job_moves(orders: Any, chunk_size: int) -> _Moves:
    loads: list[_Move] = []
    stores: list[_Move] = []
    early_stores: list[_Move] = []
    for job in orders.load_jobs.values():
        loads += _pair(job.dst_spec, job.src_spec, chunk_size)
    for job_id, job in orders.store_jobs.items():
        moves = early_stores if job_id in (orders.jobs_to_flush or ()) else stores
        moves += _pair(job.src_spec, job.dst_spec, chunk_size)
    return _Moves(loads, stores, early_stores)


def _pair(in_cache: Any, in_store: Any, chunk_size: int) -> Iterator[_Move]:
    """The store deals in chunks of blocks. Both specs list the cache groups in turn, which may start mid-chunk."""
    block_ids = iter(in_cache.block_ids.tolist())
    chunk_ids = in_store.block_ids.tolist()
    first_chunk = 0
    for num_blocks, first_index in zip(in_cache.group_sizes, in_cache.block_indices, strict=True):
        if not num_blocks:
            continue
        num_skipped = first_index % chunk_size
        for place in range(num_skipped, num_skipped + num_blocks):
            chunk, offset = divmod(place, chunk_size)
            yield next(block_ids), chunk_ids[first_chunk + chunk] * chunk_size + offset
        first_chunk += cdiv(num_skipped + num_blocks, chunk_size)


class Store:
    def __init__(
        self, connector: Any, leaf: Any, ledger: Ledger, requests: Mapping[str, Request], hash_block_size: int
    ) -> None:
        """`leaf` has the store. It is `connector`, or one of its children."""
        self._connector = connector
        self._leaf = leaf
        self._place = leaf_connectors(connector).index(leaf)
        self._ledger = ledger
        self._requests = requests
        self._hash_block_size = hash_block_size
        self._has_jobs = is_kind(leaf, OFFLOADING)
        self._labels: dict[int, int] = {}  # By slot.
        self._writers: dict[int, str | None] = {}  # Likewise.
        self._sources: dict[int, tuple[int, int]] = {}  # By the id of a block that is being loaded: its tag and slot.

    def note_step(self, metadata: Any) -> None:
        orders = leaf_metadata(self._connector, metadata)[self._place]
        if self._has_jobs:
            moves = _job_moves(orders, self._leaf.connector_scheduler.config.blocks_per_chunk)
        else:
            moves = _simple_moves(orders)

        update = self._ledger.update
        loaders_and_writers = set()
        for block_id, slot in moves.loads:
            self._sources[block_id] = (self._ledger.tags[block_id], slot)
            loaders_and_writers.add((self._ledger.writers[block_id], self._writers.get(slot)))
        for loader_id, writer_id in loaders_and_writers:
            for by_request in self._ledger.live.values():
                if loader_id in by_request:
                    by_request[loader_id].store_writers.add(writer_id)

        for block_id, slot in moves.early_stores:
            update.work_before().stores[slot] = block_id
            # The ledger may have the next owner's label already.
            self._labels[slot] = _PLACEHOLDER if block_id == NULL_BLOCK else UNPUBLISHED
            self._writers[slot] = None  # It has let its blocks go, and so has been audited.
        for block_id, slot in moves.stores:
            update.work_after().stores[slot] = block_id
            self._labels[slot] = _PLACEHOLDER if block_id == NULL_BLOCK else self._ledger.labels[block_id]
            self._writers[slot] = self._ledger.writers[block_id]

    def has_loaded_last_token(self, holding: Holding, end: int) -> bool:
        """A store that has the whole prompt reports one token less, so that the request has one to compute."""
        num_tokens = self._requests[holding.request_id].num_tokens
        ends_a_block = num_tokens % self._ledger.groups[holding.group].span == 0
        is_a_hit_of_its_own = end % self._hash_block_size == 0
        return end == num_tokens - 1 and ends_a_block and not is_a_hit_of_its_own

    def take_slots(self, holding: Holding, block_indices: range) -> list[int]:
        """The slot that each of these blocks was loaded from. One with another label becomes a false hit."""
        block_hashes = self._requests[holding.request_id].block_hashes
        hashes_in_a_block = self._ledger.groups[holding.group].span // self._hash_block_size
        slots = []
        for block_index in block_indices:
            block_id = holding.block_ids[block_index]
            tag, slot = self._sources.pop(block_id, (None, NO_STORE_SLOT))
            if block_id == NULL_BLOCK or tag != holding.tags[block_index] or slot not in self._labels:
                slots.append(NO_STORE_SLOT)
                continue
            own_label = label_of(block_hashes[(block_index + 1) * hashes_in_a_block - 1], holding.group)
            if self._labels[slot] not in (own_label, UNPUBLISHED):
                holding.false_hits.add(block_index)
            slots.append(slot)
        return slots
