"""What a pool's scheduler does about a handoff that fails: the `guard` option decides, as for any other rule."""

from collections import Counter
from typing import Any

from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs, FinishReason
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from engine_ext.guard import metrics
from engine_ext.guard.messages import HANDOFF, STOP_REASON
from engine_ext.guard.scheduler.recovery import logger
from engine_ext.guard.scheduler.scheduler import GuardedScheduler
from engine_ext.guard.scheduler.stops import StoppingScheduler
from engine_ext.handoff.peer import Refusal

UNREAD = RequestError(
    code=STOP_REASON,
    message=(
        "The handoff failed, because the prompt's blocks could not be read from the prefill pool: it has stopped, "
        "cannot be reached, or has let their lease run out. It is safe to retry."
    ),
    retryable=True,
)
STALLED = RequestError(
    code=STOP_REASON,
    message="The handoff failed, because the prefill pool did not send the blocks in time. It is safe to retry.",
    retryable=True,
)


class PoolScheduler(StoppingScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.guard_counts: Counter[str] = Counter()  # Nobody reads them if the guard is off.
        super().__init__(*args, **kwargs)
        self._side = self.connector.connector_scheduler

    def add_request(self, request: Request) -> None:
        refusal = self._side.screen(request)
        super().add_request(request)
        if refusal is not None and not request.abort_immediately:  # It has no parameters now, so it could compute.
            self._note(request, refusal)
            if refusal.is_lasting or self.options.guard == "abort":
                self._abort(request, refusal)
            elif self.options.guard == "recompute":
                self.guard_counts[metrics.RECOMPUTED] += 1

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if self.options.role == "prefill":
            return super().update_from_output(scheduler_output, model_runner_output)
        awaited = set(self._side.arrivals)
        if model_runner_output.kv_connector_output is not None:
            self._verify(model_runner_output.kv_connector_output)  # First: vLLM publishes a finished load.
        for request_id in self._side.stalled():  # It cannot be computed here, as the read may yet write its blocks.
            logger.error("The handoff of request %s has stalled; check the prefill pool, and the link.", request_id)
            self._stop(self.requests[request_id], STALLED)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if ended := awaited - self._side.arrivals.keys():
            self._explain_failed_reads(outputs, ended)
        return outputs

    def _explain_failed_reads(self, outputs: dict[int, EngineCoreOutputs], request_ids: set[str]) -> None:
        """vLLM itself ends a request whose read has failed, with no cause. Its log has NIXL's error."""
        for batch in outputs.values():
            for output in batch.outputs:
                is_unexplained = output.finish_reason == FinishReason.ERROR and output.error is None
                if is_unexplained and output.request_id in request_ids:
                    output.stop_reason = STOP_REASON
                    output.error = UNREAD
                    self.guard_counts[metrics.ABORTED] += 1

    def _verify(self, output: KVConnectorOutput) -> None:
        arrived, mode = self._side.take_arrived(output), self.options.guard
        for request_id, arrival in arrived.items() if mode != "off" else ():
            if (fault := arrival.first_fault(self.parallel_config.tensor_parallel_size)) is None:
                blocks = {(found.group, index) for found in arrival.found for index in found.indices}
                self.guard_counts[metrics.VERIFIED] += len(blocks)
                continue
            self._note(request := self.requests[request_id], refusal := Refusal(fault))
            if mode != "log" and not self._recompute(request):
                self._abort(request, refusal)

    def _note(self, request: Request, refusal: Refusal) -> None:
        self.guard_counts[metrics.VIOLATIONS[HANDOFF]] += 1
        mode, reason = self.options.guard, refusal.reason
        logger.error("Cache guard (%s): request %s broke rule '%s'. %s", mode, request.request_id, HANDOFF, reason)

    def _abort(self, request: Request, refusal: Refusal) -> None:
        message = f"The cache guard stopped this request at its handoff. {refusal.reason}"
        self._stop(request, RequestError(STOP_REASON, message, retryable=not refusal.is_lasting))

    def _stop(self, request: Request, error: RequestError) -> None:
        self.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)
        self.guard_counts[metrics.ABORTED] += 1
        self.report_stop(request, error)


class GuardedPoolScheduler(PoolScheduler, GuardedScheduler):
    pass


class PoolAsyncScheduler(PoolScheduler, AsyncScheduler):
    pass


class GuardedPoolAsyncScheduler(GuardedPoolScheduler, AsyncScheduler):
    pass
