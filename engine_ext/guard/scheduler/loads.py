"""Follows each load of a KV connector's, and has the workers take its blocks in when it has ended."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from vllm.utils.math_utils import cdiv
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from attention_backends.guard.records import NO_TAG
from engine_ext.guard.messages import NO_STORE_SLOT, BlockWork, Load
from engine_ext.guard.metrics import UNVERIFIED
from engine_ext.guard.scheduler.audits import Audits
from engine_ext.guard.scheduler.holding import Holding
from engine_ext.guard.scheduler.ledger import Ledger
from engine_ext.guard.scheduler.store import Store


class _Positions(NamedTuple):
    start: int
    end: int


class Loads:
    def __init__(
        self, ledger: Ledger, audits: Audits, store: Store | None, counts: Counter[str], connector_verifies: bool
    ) -> None:
        self._ledger = ledger
        self._audits = audits
        self._store = store
        self._counts = counts
        self._connector_verifies = connector_verifies
        self._pending: dict[Holding, _Positions] = {}
        self.verified_ids: set[str] = set()  # Of the requests whose loads vLLM's own checksums have just passed.

    def start(self, holding: Holding, start: int, end: int) -> None:
        self._pending[holding] = _Positions(start, end)

    def forget(self, holding: Holding) -> None:
        self._pending.pop(holding, None)

    def close_step(self, output: SchedulerOutput) -> None:
        """A request that is admitted with its load still pending is loaded during that step."""
        if self._store is not None:
            self._store.note_step(output.kv_connector_metadata)
        if not output.has_sync_kv_loads:
            return
        for holding, (start, end) in list(self._pending.items()):
            if holding.request_id in output.num_scheduled_tokens:
                self._finish(holding, start, end, is_sync=True)

    def finish_async(self, request: Request) -> None:
        """After a failure, vLLM has cut the request's computed tokens back to those that did arrive."""
        for by_request in self._ledger.live.values():
            holding = by_request.get(request.request_id)
            if holding is not None and holding in self._pending:
                start, end = self._pending[holding]
                end = min(end, request.num_computed_tokens)
                if self._store is not None and self._store.has_loaded_last_token(holding, end):
                    end += 1
                self._finish(holding, start, end, is_sync=False)
        self.verified_ids.discard(request.request_id)

    def _finish(self, holding: Holding, start: int, end: int, is_sync: bool) -> None:
        del self._pending[holding]
        span = self._ledger.groups[holding.group].span
        first_index = start // span
        end_index = cdiv(end, span)
        self._audits.of_writers(holding, holding.store_writers, end)
        if end <= start or self._ledger.groups[holding.group].is_recurrent:
            return

        store_slots = np.full(end_index, NO_STORE_SLOT)
        if self._store is not None:
            # A load may end inside a block that was stored full, which the request then fills in its own way.
            whole_blocks = range(first_index, end // span)
            store_slots[whole_blocks] = self._store.take_slots(holding, whole_blocks)
        tags = np.asarray(holding.expected_tags(0))[:end_index]
        if not (self._connector_verifies or holding.request_id in self.verified_ids):
            is_trusted = (store_slots == NO_STORE_SLOT) & (tags != NO_TAG)
            self._counts[UNVERIFIED] += int(np.count_nonzero(is_trusted[first_index:]))
        if is_sync and store_slots.max() == NO_STORE_SLOT:
            # Such a connector may also write over the blocks of a local prefix hit. So those are audited first, and
            # then taken in with the others.
            self._audits.before_the_step(holding, first_index)
            first_index = 0

        block_ids = np.array(holding.block_ids[:end_index])
        num_positions = np.minimum(end - span * np.arange(end_index), span)
        # This leaves out the null block, a false hit, and a block that has been granted to another request.
        is_taken_in = (tags > NO_TAG) & (tags == np.asarray(self._ledger.tags)[block_ids])
        is_taken_in[:first_index] = False
        if is_taken_in.any():
            columns = (column[is_taken_in] for column in (block_ids, tags, num_positions, store_slots))
            self._work(is_sync).loads.append(Load(holding.group, *columns))
            self._audits.await_verdict_on(block_ids[is_taken_in].tolist())

    def _work(self, is_sync: bool) -> BlockWork:
        update = self._ledger.update
        return update.work_after() if is_sync else update.work_before()


class AuditedBeforeLoads(KVCacheManager):
    """A load is not ordered with the steps, so it could overtake the check of a block that has just been released."""

    audits: Audits

    def allocate_slots(self, *args: Any, **kwargs: Any) -> KVCacheBlocks | None:
        """Keeps such blocks from a load. If no others are free, the request waits for the verdict."""
        if not kwargs.get("num_external_computed_tokens"):
            return super().allocate_slots(*args, **kwargs)
        pool = self.block_pool
        awaiting = (pool.blocks[block_id] for block_id in self.audits.unjudged_blocks())
        withheld = [block for block in awaiting if block.ref_cnt == 0]
        pool.touch(withheld)
        granted = super().allocate_slots(*args, **kwargs)
        pool.free_blocks(reversed(withheld))  # As vLLM frees them, so that a prefix outlasts its continuation.
        return granted


class CountingKVChecksums:
    """A mixin over vLLM's `KVChecksumScheduler`, which fails a load that it cannot compare.

    If snug has turned those checksums on, the other engine may not have them. Such a load is then taken on trust.
    """

    loads: Loads
    is_lenient: bool

    def _verify(self, req_id: str, pending: Any) -> bool:
        mismatches, unverified = self._compare(pending)  # type: ignore[attr-defined]
        if not (mismatches or unverified):
            self.loads.verified_ids.add(req_id)
            return True
        if self.is_lenient and not mismatches:
            return True
        return super()._verify(req_id, pending)  # type: ignore[misc]
