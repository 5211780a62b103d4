"""The guard in vLLM's scheduler. `schedule` sends the ledger's changes, and `update_from_output` reads the verdicts."""

from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput

from attention_backends.guard.geometry import NULL_BLOCK
from engine_ext.extend.releases import has_kv_checksum
from engine_ext.extend.subclasses import extend_instance
from engine_ext.guard import metrics
from engine_ext.guard.connectors import KV_CHECKSUM_KEY, followed_store
from engine_ext.guard.executor import verdicts_in
from engine_ext.guard.groups import guarded_groups
from engine_ext.guard.messages import (
    BLOCK_FAILED,
    CHECKSUM,
    NO_VERDICT,
    Update,
    Verdict,
    Violation,
    attach_update,
    update_of,
)
from engine_ext.guard.scheduler.allocation import watch
from engine_ext.guard.scheduler.audits import Audits
from engine_ext.guard.scheduler.ledger import Ledger
from engine_ext.guard.scheduler.loads import AuditedBeforeLoads, CountingKVChecksums, Loads
from engine_ext.guard.scheduler.peers import share_verdicts
from engine_ext.guard.scheduler.races import Races
from engine_ext.guard.scheduler.recovery import RecoveringScheduler, logger
from engine_ext.guard.scheduler.store import Store
from engine_ext.guard.scheduler.taint import blocks_with


class ReportKey(NamedTuple):
    """A violation is logged and counted once for each of these, however many steps the fault lasts."""

    request_id: str
    rank: int
    was_recomputed: bool


class GuardedScheduler(RecoveringScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        groups = guarded_groups(self.vllm_config, self.kv_cache_config)
        self.ledger = Ledger(self.kv_cache_config.num_blocks, groups)
        self.audits = Audits(self.ledger, self.options)
        self._loads = self._follow_loads()
        # Races are looked for only where vLLM defers frees, and so promises that there are none.
        self._races = Races(groups) if self.defer_block_free else None
        self._managers = watch(self.kv_cache_manager, self.requests, self.ledger, self.audits, self._loads, self._races)

        parallel = self.parallel_config
        self._has_peers = parallel.distributed_executor_backend == "external_launcher"
        self._ranks = set(range(parallel.tensor_parallel_size if self._has_peers else parallel.world_size))
        self.reported: dict[ReportKey, str] = {}  # The rule that was logged.

    def _follow_loads(self) -> Loads:
        if self.connector is not None and self.options.checksums:
            extend_instance(self.kv_cache_manager, AuditedBeforeLoads)
            self.kv_cache_manager.audits = self.audits
        store = None
        if self.options.checksums and (leaf := followed_store(self.connector, self.kv_cache_config)):
            store = Store(self.connector, leaf, self.ledger, self.requests, self.hash_block_size)
        loads = Loads(
            self.ledger, self.audits, store, self.guard_counts, connector_verifies=self.options.role != "both"
        )
        if self.connector is not None and has_kv_checksum(self.vllm_config.kv_transfer_config):
            extend_instance(self.kv_checksum, CountingKVChecksums)
            self.kv_checksum.loads = loads
            self.kv_checksum.is_lenient = KV_CHECKSUM_KEY in self.vllm_config.additional_config
        return loads

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        # As vLLM allocates, the ledger hears of it through allocation.py.
        if self._store_is_suspect:
            output = self._schedule_beside_a_suspect_store(*args, **kwargs)
        else:
            output = super().schedule(*args, **kwargs)

        running = output.scheduled_cached_reqs
        for manager in self._managers:
            manager.note_new_blocks(compress(running.req_ids, running.new_block_ids))
            for request in output.scheduled_new_reqs:
                manager.sync_holding(request.req_id)
        if self.connector is not None:
            self._loads.close_step(output)  # It may find a false hit, which an admitted request's tags must show.
        if self._brief_ids:
            self._audit_last_steps(output)  # Such an audit covers a prefix hit too.
        for request in output.scheduled_new_reqs:
            for manager in self._managers:
                manager.note_admitted(request.req_id, request.num_computed_tokens)
        self.audits.scrub()

        update = self.ledger.close_step()
        attach_update(output, update)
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

        if update.step > self._judged_step + 1:
            self._withdraw_unjudged(update.step)
        if update.before or update.after:
            self._count_audits(update)
        violations = self._violations_of(update.step, scheduler_output, model_runner_output)
        if violations:
            self._report(violations)
            if self.options.guard != "log":
                for request in self._recover(update.step, violations):
                    self.report_stop(request, BLOCK_FAILED)
        self._judged_step = update.step
        self.audits.settle(update.step)

        # Only now does vLLM accept the step's tokens. It drops those of a request that has been aborted or preempted.
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        self.ledger.settle(update.step)
        return outputs

    def _update_from_kv_xfer_finished(self, kv_connector_output: KVConnectorOutput) -> None:
        for request_id in kv_connector_output.finished_recving or ():
            self._loads.finish_async(self.requests[request_id])
        super()._update_from_kv_xfer_finished(kv_connector_output)

    def _count_audits(self, update: Update) -> None:
        for work in filter(None, (update.before, update.after)):
            for audit in work.audits.values():
                self.guard_counts[metrics.CHECKSUMMED] += int(np.count_nonzero(audit.block_ids))

    def _violations_of(self, step: int, scheduled: SchedulerOutput, result: ModelRunnerOutput) -> list[Violation]:
        """What the ranks have found, and what the scheduler finds itself."""
        violations = self._races.settle(step) if self._races else []
        verdicts = verdicts_in(result)
        if self._has_peers:
            verdicts = share_verdicts(verdicts, step, list(scheduled.num_scheduled_tokens))

        silent_ranks = self._ranks.copy()
        for verdict in verdicts:
            if verdict.step != step:
                continue
            silent_ranks.discard(verdict.rank)
            if verdict.changed_tags:
                violations += self._violations_of_bytes(verdict)
            violations += verdict.violations
            if verdict.rank == 0:  # Every rank checks the same block ids.
                self.guard_counts[metrics.CHECKED] += verdict.blocks_checked
        for rank in silent_ranks:
            audited = [holding.request_id for holding in self.ledger.holdings() if holding.last_audit >= step]
            for request_id in [*scheduled.num_scheduled_tokens, *audited]:
                violations.append(
                    Violation(request_id, rank, NO_VERDICT, group=0, block_id=NULL_BLOCK, position=0, tainted_from=0)
                )
        return [violation for violation in violations if not self._is_outdated(violation.request_id, step)]

    def _violations_of_bytes(self, verdict: Verdict) -> list[Violation]:
        """One for each changed block, and each request that holds it or has held it."""
        violations = []
        for holding, block_index in blocks_with(self.ledger, set(verdict.changed_tags)):
            block_id = holding.block_ids[block_index]
            position = block_index * self.ledger.groups[holding.group].span
            violations.append(
                Violation(holding.request_id, verdict.rank, CHECKSUM, holding.group, block_id, position, position)
            )
        return violations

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
