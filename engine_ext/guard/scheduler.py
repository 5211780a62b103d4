"""The scheduler's half of the guard: it sends the ledger's changes out, and acts on the verdicts."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from engine_ext.guard.groups import guarded_groups
from engine_ext.guard.ledger import Ledger
from engine_ext.guard.messages import UPDATE_ATTRIBUTE, Violation
from engine_ext.guard.pool import watch
from quant_methods.options import NAME, read_options

logger = init_logger(f"vllm.{NAME}")

# Their stores are this engine's own. Others cannot be reset, or are shared and cannot be while requests run.
_OFFLOADING_CONNECTORS = ("OffloadingConnector", "SimpleCPUOffloadConnector")

STOP_REASON = "snug_cache_guard"
_ERROR = RequestError(
    code=STOP_REASON,
    message="The cache guard stopped this request, because a cache page failed its check. It is safe to retry.",
    retryable=True,
)


class GuardedScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        groups = guarded_groups(self.vllm_config, self.kv_cache_config)
        page_tokens = {group: geometry.block_size * geometry.cp_size for group, geometry in groups.items()}
        self.ledger = Ledger(self.kv_cache_config.num_blocks, page_tokens)
        self.guard_mode = read_options(self.vllm_config.additional_config).guard
        self._logged: set[tuple[str, int]] = set()  # (request, rank)
        watch(self.kv_cache_manager, self.ledger, self.requests)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        output = super().schedule(*args, **kwargs)
        admitted = (request.req_id for request in output.scheduled_new_reqs)
        setattr(output, UPDATE_ATTRIBUTE, self.ledger.close_step(admitted, output.num_scheduled_tokens))
        return output

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if not scheduler_output.num_scheduled_tokens and not hasattr(scheduler_output, UPDATE_ATTRIBUTE):
            return super().update_from_output(scheduler_output, model_runner_output)  # Made up by fault recovery.
        step, stopped = getattr(scheduler_output, UPDATE_ATTRIBUTE).step, []
        if violations := self._violations(step, scheduler_output, model_runner_output):
            self._log(violations)
            if self.guard_mode == "abort":
                stopped = self._abort(violations)  # First: vLLM drops the tokens of a request that has finished.
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        for request in stopped:
            outputs.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(_error_output(request))
        self.ledger.settle(step)
        return outputs

    def _violations(self, step: int, scheduled: SchedulerOutput, result: ModelRunnerOutput) -> list[Violation]:
        verdicts = {verdict.rank: verdict for verdict in getattr(result, "verdicts", ()) if verdict.step == step}
        violations = []
        for rank in range(self.parallel_config.world_size):
            if rank in verdicts:
                violations += verdicts[rank].violations
            else:
                violations += [Violation(id_, rank, "no verdict", 0, 0, 0, 0) for id_ in scheduled.num_scheduled_tokens]
        return violations

    def _log(self, violations: list[Violation]) -> None:
        """Once for each request and rank, however many steps the fault lasts."""
        for violation in violations:
            if (key := (violation.request_id, violation.rank)) not in self._logged:
                self._logged.add(key)
                logger.error(
                    "Cache guard (%s): request %s broke rule '%s' on rank %d, at page %d of group %d, position %d.",
                    self.guard_mode,
                    violation.request_id,
                    violation.rule,
                    violation.rank,
                    violation.page,
                    violation.group,
                    violation.position,
                )
        known = {*self.requests, *(violation.request_id for violation in violations)}
        self._logged = {key for key in self._logged if key[0] in known}

    def _abort(self, violations: list[Violation]) -> list[Request]:
        starts: dict[str, int] = {}
        for violation in violations:
            starts[violation.request_id] = min(violation.step_start, starts.get(violation.request_id, 2**63))
        # A page computed from a bad read passes every rule, so those who hold one are stopped from here.
        # The holders of a page that itself breaks a rule each get their own verdict.
        tainted = self.ledger.spread(starts)
        for request_id in tainted.keys() - starts.keys():
            logger.error("Cache guard (abort): request %s holds a page that a stopped request wrote.", request_id)
        for violation in violations:
            tainted[violation.request_id] = min(violation.position, tainted[violation.request_id])

        pages = self._suspect_pages(tainted)
        stopped = self.finish_requests(tainted, RequestStatus.FINISHED_ERROR)
        self.kv_cache_manager.evict_blocks(pages)
        for holding in self.ledger.holdings():
            while holding.request_id in tainted and holding.false_hits:  # Or each retry would hit the same page.
                self.kv_cache_manager.block_pool.cached_block_hash_to_block.pop(*holding.false_hits.pop())
        if self.connector is not None:
            offloads = self.vllm_config.kv_transfer_config.kv_connector in _OFFLOADING_CONNECTORS
            if not (offloads and self.reset_connector_cache()):
                logger.error("Cache guard (abort): if the KV connector stores pages, it may hold bad ones; clear it.")
        return stopped

    def _suspect_pages(self, first_positions: Mapping[str, int]) -> set[int]:
        """These requests' pages from a position on, and all that they hold in groups that the guard does not cover."""
        ledger, pages = self.ledger, set[int]()
        for holding in ledger.holdings():
            if holding.request_id in first_positions:
                first = first_positions[holding.request_id] // ledger.page_tokens[holding.group]
                pages.update(
                    holding.pages[i] for i in range(first, len(holding.pages)) if ledger.still_holds(holding, i)
                )
        for group, manager in enumerate(self.kv_cache_manager.coordinator.single_type_managers):
            for request_id in () if group in ledger.page_tokens else first_positions:
                pages.update(block.block_id for block in manager.req_to_blocks.get(request_id, ()))
        return pages


def _error_output(request: Request) -> EngineCoreOutput:
    """A server raises `error`. An offline caller sees only the two reasons."""
    return EngineCoreOutput(
        request_id=request.request_id,
        new_token_ids=[],
        pooling_output=torch.empty(0) if request.pooling_params else None,
        finish_reason=FinishReason.ERROR,
        stop_reason=STOP_REASON,
        events=request.take_events(),
        trace_headers=request.trace_headers,
        error=_ERROR,
    )
