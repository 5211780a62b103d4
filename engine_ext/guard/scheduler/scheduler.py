"""The scheduler's half of the guard: it sends the ledger's changes out, and reads the verdicts."""

from collections import Counter
from itertools import compress
from typing import Any
from weakref import WeakKeyDictionary

from vllm.platforms import current_platform
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput

from engine_ext.guard import metrics
from engine_ext.guard.groups import guarded_groups
from engine_ext.guard.messages import BLOCK_FAILED, NO_VERDICT, UPDATE_ATTRIBUTE, Violation
from engine_ext.guard.scheduler.allocation import watch
from engine_ext.guard.scheduler.ledger import Ledger
from engine_ext.guard.scheduler.peers import share_verdicts
from engine_ext.guard.scheduler.races import Races
from engine_ext.guard.scheduler.recovery import RecoveringScheduler, logger
from engine_ext.guard.scheduler.seals import SCRUB_RATES, Seals, count_checksummed


class GuardedScheduler(RecoveringScheduler):
    _is_idle = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        options, cache = self.options, self.kv_cache_config
        groups, seals = guarded_groups(self.vllm_config, cache), None
        sizes = [cache.kv_cache_groups[group].page_size_bytes for group, shape in groups.items() if not shape.states]
        if options.checksums and sizes:
            blocks_per_second = SCRUB_RATES[current_platform.device_type] / max(*sizes, 1)
            seals = Seals(cache.num_blocks, options.scrub_seconds, blocks_per_second)
        self.ledger = Ledger(cache.num_blocks, groups, seals)
        self._races = Races(groups) if self.defer_block_free else None  # Where vLLM undertakes to prevent them.
        self._tagging = watch(self.kv_cache_manager, self.ledger, self.requests, self._races)
        parallel = self.parallel_config
        self._has_peers = parallel.distributed_executor_backend == "external_launcher"
        self._ranks = parallel.tensor_parallel_size if self._has_peers else parallel.world_size
        self.guard_mode, self.guard_counts, self._rebuilt_after = options.guard, Counter(), WeakKeyDictionary()
        self.reported: dict[tuple[str, int, bool], str] = {}  # The rule logged for (request, rank, recomputed).

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        schedule = self._schedule_beside_a_suspect_store if self._store_is_suspect else super().schedule
        output = schedule(*args, **kwargs)
        new, cached = output.scheduled_new_reqs, output.scheduled_cached_reqs
        for manager in self._tagging:
            if new:
                manager.send_expectations([request.req_id for request in new], admitted=True)
            manager.send_expectations(compress(cached.req_ids, cached.new_block_ids), admitted=False)
        update, self._is_idle = self.ledger.close_step(self._is_idle), False
        update.loads_are_sync = output.has_sync_kv_loads
        setattr(output, UPDATE_ATTRIBUTE, update)
        if self._races:
            self._races.in_flight.append((update.step, output.num_scheduled_tokens))
        return output

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if not scheduler_output.num_scheduled_tokens and not hasattr(scheduler_output, UPDATE_ATTRIBUTE):
            return super().update_from_output(scheduler_output, model_runner_output)  # Made up by fault recovery.
        update = getattr(scheduler_output, UPDATE_ATTRIBUTE)
        self.guard_counts[metrics.CHECKSUMMED] += count_checksummed(update.full_blocks)
        if violations := self._violations(update.step, scheduler_output, model_runner_output):
            self._log(violations)
            if self.guard_mode != "log":  # First: vLLM drops the tokens of a request that has finished or is stale.
                for request in self._recover(update.step, violations):
                    self.report_stop(request, BLOCK_FAILED)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        self.ledger.settle(update.step)
        self._is_idle = not self.get_num_unfinished_requests()
        return outputs

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        if (stats := super().make_stats(*args, **kwargs)) is not None:
            metrics.attach(stats, self.guard_counts, self.ledger.seals.last_scrub_seconds if self.ledger.seals else 0)
        return stats

    def _violations(self, step: int, scheduled: SchedulerOutput, result: ModelRunnerOutput) -> list[Violation]:
        violations = self._races.settle(step) if self._races else []
        verdicts, silent = getattr(result, "verdicts", ()), set(range(self._ranks))
        if self._has_peers:
            verdicts = share_verdicts(verdicts, step, list(scheduled.num_scheduled_tokens))
        for verdict in verdicts:
            if verdict.step == step:
                silent.discard(verdict.rank)
                violations += verdict.violations
                if verdict.rank == 0:
                    self.guard_counts[metrics.CHECKED] += verdict.blocks_checked
                    self.guard_counts[metrics.UNVERIFIED] += verdict.blocks_unverified
        for rank in silent:
            violations += [Violation(id_, rank, NO_VERDICT, 0, 0, 0, 0) for id_ in scheduled.num_scheduled_tokens]
        return violations and [found for found in violations if not self._is_outdated(found.request_id, step)]

    def _log(self, violations: list[Violation]) -> None:
        """Once for each request and rank, however many steps the fault lasts, and once more if it is recomputed."""
        for violation in violations:
            key = violation.request_id, violation.rank, self.requests.get(violation.request_id) in self._rebuilt_after
            if key not in self.reported:
                self.reported[key] = violation.rule
                self.guard_counts[metrics.VIOLATIONS[violation.rule]] += 1
                logger.error(
                    "Cache guard (%s): request %s broke rule '%s' on rank %d, at block %d of group %d, position %d.",
                    self.guard_mode,
                    violation.request_id,
                    violation.rule,
                    violation.rank,
                    violation.block,
                    violation.group,
                    violation.position,
                )
        known = {*self.requests, *(violation.request_id for violation in violations)}
        self.reported = {key: rule for key, rule in self.reported.items() if key[0] in known}


class GuardedAsyncScheduler(GuardedScheduler, AsyncScheduler):
    pass
