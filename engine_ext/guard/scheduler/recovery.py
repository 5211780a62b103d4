"""What the scheduler does about a failed check: it takes the bad blocks out of use, then recomputes or aborts."""

import time
from typing import Any
from weakref import WeakKeyDictionary

from vllm.logger import init_logger
from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from attention_backends.guard.geometry import NULL_BLOCK
from engine_ext.guard.connectors import has_own_store, leaf_connectors
from engine_ext.guard.messages import CHECKSUM, NO_VERDICT, Violation
from engine_ext.guard.metrics import ABORTED, RECOMPUTED
from engine_ext.guard.scheduler.endings import EndingScheduler
from engine_ext.guard.scheduler.taint import Taints, earliest, readers_of, spread, tainted_blocks
from quant_methods.options import NAME

logger = init_logger(f"vllm.{NAME}")


class RecoveringScheduler(EndingScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # For each request that has been recomputed, the last step that ran on its old blocks.
        self._recomputed_after: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self._store_is_suspect = False

    def _is_outdated(self, request_id: str, step: int) -> bool:
        """Whether this step ran on blocks that the request has given up since."""
        request = self.requests.get(request_id)
        return request is not None and step <= self._recomputed_after.get(request, -1)

    def _recover(self, step: int, violations: list[Violation]) -> list[Request]:
        """Returns the requests that it has aborted."""
        overwritten = self._overwritten_by_states(violations)
        taints = self._taints_of(violations, overwritten)
        changed_bytes = earliest(
            (violation.request_id, violation.position) for violation in violations if violation.rule == CHECKSUM
        )
        # Nobody knows when a block's bytes changed, so these requests may have returned wrong tokens already.
        found_late = spread(self.ledger, changed_bytes, is_late=True)
        taints = earliest([*taints.items(), *found_late.items()])
        violators = {violation.request_id for violation in violations}

        suspects = overwritten | self._blocks_of(taints)  # Before the requests let them go.
        unheard = {violation.request_id for violation in violations if violation.rule == NO_VERDICT}
        aborted = self._endings_of(unheard | found_late.keys())
        aborted += self._recompute_or_abort(step, taints, violators, found_late)
        self.guard_counts[ABORTED] += len(aborted)
        suspects |= self._untraceable_blocks(taints, changed_bytes)
        self._evict(suspects, taints)
        return aborted

    def _taints_of(self, violations: list[Violation], overwritten: set[int]) -> Taints:
        """The requests to stop, each with the position from which its blocks are evicted."""
        bad_writes = [(violation.request_id, violation.tainted_from) for violation in violations]
        readers = [reader for block_id in overwritten for reader in readers_of(self.ledger, block_id)]
        taints = spread(self.ledger, earliest(bad_writes + readers))

        # Eviction starts earlier, at the position that broke the rule. That is added only after the spread, because the
        # other holders of the blocks there may be sound. If they are not, they get a verdict of their own.
        bad_reads = [(violation.request_id, violation.position) for violation in violations]
        return earliest([*taints.items(), *bad_reads])

    def _overwritten_by_states(self, violations: list[Violation]) -> set[int]:
        """A Mamba state has no slot mapping, so a write to the wrong block leaves no mark for that block's holders."""
        recurrent_groups = [group for group, geometry in self.ledger.groups.items() if geometry.is_recurrent]
        block_ids = {violation.block_id for violation in violations if violation.group in recurrent_groups}
        return {block_id for block_id in block_ids if NULL_BLOCK < block_id < len(self.ledger.tags)}

    def _blocks_of(self, taints: Taints) -> set[int]:
        """These requests' tainted blocks, and all that they hold in the groups that the guard does not cover."""
        block_ids = tainted_blocks(self.ledger, taints)
        for group, manager in enumerate(self.kv_cache_manager.coordinator.single_type_managers):
            if group in self.ledger.groups:
                continue
            for request_id in taints:
                block_ids.update(block.block_id for block in manager.req_to_blocks.get(request_id, ()))
        return block_ids

    def _untraceable_blocks(self, taints: Taints, changed_bytes: Taints) -> set[int]:
        """Every cached block past the fault's position, in the two cases in which the ledger cannot name the bad ones.

        A request may have read the changed bytes, cached what it computed from them, and finished long ago. And the
        ledger does not know from which positions a cached Mamba state was computed.
        """
        has_states = any(geometry.is_recurrent for geometry in self.ledger.groups.values())
        untraceable = taints if has_states else changed_bytes
        if not untraceable:
            return set()
        position = min(untraceable.values())
        blocks = self.kv_cache_manager.block_pool.blocks
        return {block.block_id for block in blocks if (block.block_hash_num_tokens or 0) > position}

    def _recompute_or_abort(self, step: int, taints: Taints, violators: set[str], found_late: Taints) -> list[Request]:
        to_abort = []
        for request_id in taints:
            request = self.requests.get(request_id)
            if request is None or request.is_finished() or self._is_outdated(request_id, step):
                continue
            if request_id not in violators:
                logger.error(
                    "Cache guard (%s): request %s holds a block that a stopped request wrote.",
                    self.options.guard,
                    request_id,
                )
            has_answered = self._has_answered_from_its_blocks(request)
            may_have_returned_wrong_tokens = has_answered and request_id in found_late
            keeps_its_tokens = has_answered and not may_have_returned_wrong_tokens
            self.audits.for_the_last_time(request_id, taints[request_id] if keeps_its_tokens else 0)
            if may_have_returned_wrong_tokens or not self._recompute(request):
                to_abort.append(request_id)

        aborted = []
        for request_id in to_abort:  # Given several at once, vLLM frees them in an order that differs between ranks.
            aborted += self.finish_requests(request_id, RequestStatus.FINISHED_ERROR)
        return aborted

    def _has_answered_from_its_blocks(self, request: Request) -> bool:
        """A request that resumes after a preemption has tokens, but none yet from its new blocks."""
        if request.resumable:  # A streaming session's outputs become its prompt.
            return True
        holdings = (holding for holding in self.ledger.holdings() if holding.request_id == request.request_id)
        return any(
            holding.first_output is not None and holding.first_output < request.num_output_tokens
            for holding in holdings
        )

    def _recompute(self, request: Request) -> bool:
        """Makes the request build its cache again, without the prefix cache. Returns False if it may not or cannot.

        A request gets one such try: a fault that outlives new blocks will not go away.
        """
        if self.options.guard != "recompute" or request in self._recomputed_after:
            return False
        if request.status == RequestStatus.RUNNING:
            self.running.remove(request)
            self._preempt_request(request, time.monotonic(), drop_stale_output=True)
        elif request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            self.discard_load(request)
        elif self._holds_kv_blocks(request):  # vLLM can take blocks only from a request that runs.
            return False
        else:  # It has been preempted already, perhaps with the bad step's token still to come.
            request.drop_stale_output = True
        request.prefix_cache_hit_limit = 0
        self._recomputed_after[request] = self.ledger.update.step - 1
        self.guard_counts[RECOMPUTED] += 1
        return True

    def _evict(self, block_ids: set[int], taints: Taints) -> None:
        self.kv_cache_manager.evict_blocks(block_ids)
        self._evict_false_hashes(taints)
        self._reset_own_stores()  # At once: a store in flight must not end on a block that has lost its hash.
        has_other_store = not all(map(has_own_store, leaf_connectors(self.connector)))
        if has_other_store and self.options.role == "both":  # A pool's connector stores nothing.
            logger.error(
                "Cache guard (%s): if a KV connector stores blocks, it may hold bad ones; clear it.", self.options.guard
            )

    def _evict_false_hashes(self, taints: Taints) -> None:
        """Or each retry of the request would hit the same wrong block."""
        prefix_cache = self.kv_cache_manager.block_pool.cached_block_hash_to_block
        for holding in self.ledger.holdings():
            if holding.request_id not in taints:
                continue
            for block_hash, block_id in holding.false_hashes:
                prefix_cache.pop(make_block_hash_with_group_id(block_hash, holding.group), block_id)
            holding.false_hashes.clear()

    def _reset_own_stores(self) -> None:
        stores = filter(has_own_store, leaf_connectors(self.connector))
        results = [store.reset_cache() for store in stores]  # False for one that still has transfers in flight.
        self._store_is_suspect = False in results

    def _schedule_beside_a_suspect_store(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        """A store cannot be reset until its transfers have ended. Meanwhile nobody is admitted, who might read it."""
        self._reset_own_stores()
        pause_state = self.pause_state
        if self._store_is_suspect and pause_state == PauseState.UNPAUSED:
            self._pause_state = PauseState.PAUSED_NEW
        output = super().schedule(*args, **kwargs)
        self._pause_state = pause_state
        return output
