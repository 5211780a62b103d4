"""The guard in vLLM's scheduler. `schedule` sends the ledger's changes, and `update_from_output` reads the verdicts."""

from itertools import compress
from typing import Any, NamedTuple

from vllm.platforms import current_platform
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput

from attention_backends.guard.checksums.layout import NOT_FULL
from attention_backends.guard.geometry import NULL_BLOCK, Geometry
from engine_ext.guard import metrics
from engine_ext.guard.executor import verdicts_in
from engine_ext.guard.groups import guarded_groups
from engine_ext.guard.messages import BLOCK_FAILED, NO_VERDICT, Verdict, Violation, attach_update, update_of
from engine_ext.guard.scheduler.allocation import watch
from engine_ext.guard.scheduler.ledger import Ledger
from engine_ext.guard.scheduler.peers import share_verdicts
from engine_ext.guard.scheduler.races import Races
from engine_ext.guard.scheduler.recovery import RecoveringScheduler, logger
from engine_ext.guard.scheduler.seals import SCRUB_RATES, Seals


class ReportKey(NamedTuple):
    """A violation is logged and counted once for each of these, however many steps the fault lasts."""

    request_id: str
    rank: int
    was_recomputed: bool


class GuardedScheduler(RecoveringScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        groups = guarded_groups(self.vllm_config, self.kv_cache_config)
        self.ledger = Ledger(self.kv_cache_config.num_blocks, groups, self._make_seals(groups))
        # Races are looked for only where vLLM defers frees, and so promises that there are none.
        self._races = Races(groups) if self.defer_block_free else None
        self._managers = watch(self.kv_cache_manager, self.ledger, self.requests, self._races)

        parallel = self.parallel_config
        self._has_peers = parallel.distributed_executor_backend == "external_launcher"
        self._num_ranks = parallel.tensor_parallel_size if self._has_peers else parallel.world_size
        self._is_idle = True
        self.reported: dict[ReportKey, str] = {}  # The rule that was logged.

    def _make_seals(self, groups: dict[int, Geometry]) -> Seals | None:
        cache = self.kv_cache_config
        sealed_groups = [group for group, geometry in groups.items() if not geometry.is_recurrent]
        if not (self.options.checksums and sealed_groups):
            return None
        block_bytes = max(cache.kv_cache_groups[group].page_size_bytes for group in sealed_groups)
        blocks_per_second = SCRUB_RATES[current_platform.device_type] / max(block_bytes, 1)
        return Seals(cache.num_blocks, self.options.scrub_seconds, blocks_per_second)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        # As vLLM allocates, the ledger hears of it through allocation.py.
        if self._store_is_suspect:
            output = self._schedule_beside_a_suspect_store(*args, **kwargs)
        else:
            output = super().schedule(*args, **kwargs)

        admitted = [request.req_id for request in output.scheduled_new_reqs]
        running = output.scheduled_cached_reqs
        for manager in self._managers:
            if admitted:
                manager.note_scheduled(admitted, admitted=True)
            with_new_blocks = compress(running.req_ids, running.new_block_ids)
            manager.note_scheduled(with_new_blocks, admitted=False)

        update = self.ledger.close_step(was_idle=self._is_idle)
        update.loads_are_sync = output.has_sync_kv_loads
        attach_update(output, update)
        self._is_idle = False
        if self._races:
            self._races.note_step(update.step, output.num_scheduled_tokens)
        return output

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        update = update_of(scheduler_output)
        if update is None:
            assert not scheduler_output.num_scheduled_tokens, "A step with tokens has lost the guard's update."
            return super().update_from_output(scheduler_output, model_runner_output)

        self.guard_counts[metrics.CHECKSUMMED] += len(update.due_labels) - update.due_labels.count(NOT_FULL)
        violations = self._violations_of(update.step, scheduler_output, model_runner_output)
        if violations:
            self._report(violations)
            if self.options.guard != "log":
                for request in self._recover(update.step, violations):
                    self.report_stop(request, BLOCK_FAILED)

        # Only now does vLLM accept the step's tokens. It drops those of a request that has been aborted or preempted.
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        self.ledger.settle(update.step)
        self._is_idle = self.get_num_unfinished_requests() == 0
        return outputs

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        stats = super().make_stats(*args, **kwargs)
        if stats is not None:
            seals = self.ledger.seals
            metrics.attach(stats, self.guard_counts, seals.scrub.last_pass_seconds if seals else 0)
        return stats

    def _violations_of(self, step: int, scheduled: SchedulerOutput, result: ModelRunnerOutput) -> list[Violation]:
        """What the ranks have found, and what the scheduler finds itself."""
        violations = self._races.settle(step) if self._races else []
        verdicts = verdicts_in(result)
        if self._has_peers:
            verdicts = share_verdicts(verdicts, step, list(scheduled.num_scheduled_tokens))

        silent_ranks = set(range(self._num_ranks))
        for verdict in verdicts:
            if verdict.step == step:
                silent_ranks.discard(verdict.rank)
                violations += verdict.violations
                self._count_blocks(verdict)
        for rank in silent_ranks:
            for request_id in scheduled.num_scheduled_tokens:
                violations.append(
                    Violation(request_id, rank, NO_VERDICT, group=0, block_id=NULL_BLOCK, position=0, tainted_from=0)
                )
        return [violation for violation in violations if not self._is_outdated(violation.request_id, step)]

    def _count_blocks(self, verdict: Verdict) -> None:
        if verdict.rank == 0:  # Every rank checks the same block ids.
            self.guard_counts[metrics.CHECKED] += verdict.blocks_checked
            self.guard_counts[metrics.UNVERIFIED] += verdict.blocks_unverified

    def _report(self, violations: list[Violation]) -> None:
        for violation in violations:
            was_recomputed = self.requests.get(violation.request_id) in self._recomputed_after
            key = ReportKey(violation.request_id, violation.rank, was_recomputed)
            if key in self.reported:
                continue
            self.reported[key] = violation.rule
            self.guard_counts[metrics.VIOLATIONS[violation.rule]] += 1
            logger.error(
                "Cache guard (%s): request %s broke rule '%s' on rank %d, at block %d of group %d, position %d.",
                self.options.guard,
                violation.request_id,
                violation.rule,
                violation.rank,
                violation.block_id,
                violation.group,
                violation.position,
            )

        # Forget the requests that have gone.
        current = {*self.requests, *(violation.request_id for violation in violations)}
        self.reported = {key: rule for key, rule in self.reported.items() if key.request_id in current}


class GuardedAsyncScheduler(GuardedScheduler, AsyncScheduler):
    pass
