"""What the scheduler does about a failed check: it takes the bad blocks out of use, then recomputes or aborts."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from vllm.logger import init_logger
from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from engine_ext.guard.messages import Violation
from engine_ext.guard.metrics import ABORTED, RECOMPUTED
from engine_ext.guard.scheduler.ledger import NULL_BLOCK, Ledger
from engine_ext.guard.scheduler.stops import StoppingScheduler
from quant_methods.options import NAME

logger = init_logger(f"vllm.{NAME}")

# Their stores are this engine's own. Others cannot be reset, or are shared and cannot be while requests run.
_OFFLOADING_CONNECTORS = ("OffloadingConnector", "SimpleCPUOffloadConnector")


def _connectors(connector: Any) -> list[Any]:
    if children := getattr(connector, "_connectors", None):
        return [leaf for child in children for leaf in _connectors(child)]
    return [] if connector is None else [connector]


def _is_own_store(connector: Any) -> bool:
    return any(base.__name__ in _OFFLOADING_CONNECTORS for base in type(connector).__mro__)


def _earliest(positions: Iterable[tuple[str, int]]) -> dict[str, int]:
    return dict(sorted(positions, reverse=True))


class RecoveringScheduler(StoppingScheduler):
    ledger: Ledger
    guard_mode: str
    guard_counts: Counter[str]
    _store_is_suspect = False
    _rebuilt_after: WeakKeyDictionary[Request, int]  # The last step that ran on a recomputed request's old blocks.

    def _is_outdated(self, request_id: str, step: int) -> bool:
        request = self.requests.get(request_id)
        return request is not None and step <= self._rebuilt_after.get(request, -1)

    def _recover(self, step: int, violations: list[Violation]) -> list[Request]:
        """Returns the requests that it has aborted."""
        # A block computed from a bad read passes every rule, so those who hold one are stopped from here.
        # The holders of a block that itself breaks a rule each get their own verdict.
        starts = _earliest((violation.request_id, violation.tainted_from) for violation in violations)
        overwritten = self._overwritten_by_states(violations)
        readers = [reader for block_id in overwritten for reader in self.ledger.readers_of(block_id)]
        tainted = self.ledger.spread(_earliest([*starts.items(), *readers]))
        # Nobody knows when a block's bytes changed, so its holders may have returned tokens from them already.
        changed = _earliest((found.request_id, found.position) for found in violations if found.rule == "checksum")
        late = self.ledger.spread(changed)
        tainted = _earliest([*tainted.items(), *((found.request_id, found.position) for found in violations)])
        suspects = self._suspect_blocks(tainted) | overwritten

        doomed = []
        for request_id in tainted:
            request = self.requests.get(request_id)
            if request is None or request.is_finished() or self._is_outdated(request_id, step):
                continue
            if request_id not in starts:
                logger.error(
                    "Cache guard (%s): request %s holds a block that a stopped request wrote.",
                    self.guard_mode,
                    request_id,
                )
            if (request_id in late and request.num_output_tokens) or not self._recompute(request):
                doomed.append(request_id)
        # One by one: given several, vLLM frees them in an order that differs between processes.
        stopped = [request for one in doomed for request in self.finish_requests(one, RequestStatus.FINISHED_ERROR)]
        self.guard_counts[ABORTED] += len(stopped)

        # The ledger has forgotten who read changed bytes and finished, and does not follow a cached state's hash.
        has_states = any(geometry.states for geometry in self.ledger.groups.values())
        if untraced := tainted if has_states else changed:
            depth, blocks = min(untraced.values()), self.kv_cache_manager.block_pool.blocks
            suspects.update(block.block_id for block in blocks if (block.block_hash_num_tokens or 0) > depth)
        self._evict(suspects, tainted)
        return stopped

    def _overwritten_by_states(self, violations: list[Violation]) -> set[int]:
        """A Mamba state has no slot mapping, so a write to the wrong block leaves no mark for that block's holders."""
        states = [group for group, geometry in self.ledger.groups.items() if geometry.states]
        blocks = {found.block for found in violations if found.group in states}
        return {block for block in blocks if NULL_BLOCK < block < len(self.ledger.tags)}

    def _recompute(self, request: Request) -> bool:
        """Once for each request: a fault that outlives new blocks will not go away."""
        if self.guard_mode != "recompute" or request in self._rebuilt_after:
            return False
        if request.status == RequestStatus.RUNNING:
            self.running.remove(request)
            self._preempt_request(request, time.monotonic(), drop_stale_output=True)
        elif request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:  # It keeps its blocks until the load has ended.
            request.num_computed_tokens = 0
            self._refresh_queued_workload(request)
            self.failed_recving_kv_req_ids.add(request.request_id)
        elif self._holds_kv_blocks(request):  # vLLM can take blocks only from a request that runs.
            return False
        else:  # Preempted already, perhaps with the bad step's token still to come.
            request.drop_stale_output = True
        request.prefix_cache_hit_limit = 0
        self._rebuilt_after[request] = self.ledger.update.step - 1
        self.guard_counts[RECOMPUTED] += 1
        return True

    def _suspect_blocks(self, first_positions: Mapping[str, int]) -> set[int]:
        """These requests' blocks from a position on, and all that they hold in groups that the guard does not cover."""
        ledger, blocks = self.ledger, set[int]()
        for holding in ledger.holdings():
            if holding.request_id in first_positions:
                first = first_positions[holding.request_id] // ledger.groups[holding.group].span
                blocks.update(
                    holding.blocks[i] for i in range(first, len(holding.blocks)) if ledger.still_holds(holding, i)
                )
        for group, manager in enumerate(self.kv_cache_manager.coordinator.single_type_managers):
            for request_id in () if group in ledger.groups else first_positions:
                blocks.update(block.block_id for block in manager.req_to_blocks.get(request_id, ()))
        return blocks

    def _evict(self, blocks: set[int], tainted: Mapping[str, int]) -> None:
        self.kv_cache_manager.evict_blocks(blocks)
        cached = self.kv_cache_manager.block_pool.cached_block_hash_to_block
        for holding in self.ledger.holdings():
            while holding.request_id in tainted and holding.false_hits:  # Or each retry would hit the same block.
                block_hash, block = holding.false_hits.pop()
                cached.pop(make_block_hash_with_group_id(block_hash, holding.group), block)
        self._reset_stores()  # At once: a store in flight must not end on a block that has lost its hash.
        is_pool = self.options.role != "both"
        if not is_pool and not all(map(_is_own_store, _connectors(self.connector))):
            logger.error(
                "Cache guard (%s): if a KV connector stores blocks, it may hold bad ones; clear it.", self.guard_mode
            )

    def _reset_stores(self) -> None:
        results = [store.reset_cache() for store in _connectors(self.connector) if _is_own_store(store)]
        self._store_is_suspect = False in results

    def _schedule_beside_a_suspect_store(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        """A store cannot be reset until its transfers have ended. Meanwhile nobody is admitted, who might read it."""
        self._reset_stores()
        state = self.pause_state
        if self._store_is_suspect and state == PauseState.UNPAUSED:
            self._pause_state = PauseState.PAUSED_NEW
        output = super().schedule(*args, **kwargs)
        self._pause_state = state
        return output
