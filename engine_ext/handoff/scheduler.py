"""What a pool's scheduler does about a handoff that fails. The `guard` option decides, as for the guard's own rules."""

from typing import Any

from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs, FinishReason
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from engine_ext.guard import metrics
from engine_ext.guard.messages import HANDOFF, STOP_REASON
from engine_ext.guard.scheduler.scheduler import GuardedScheduler
from engine_ext.guard.scheduler.stops import StoppingScheduler
from engine_ext.handoff.peer import Refusal
from quant_methods.options import NAME

logger = init_logger(f"vllm.{NAME}")

_READ_FAILED = RequestError(
    code=STOP_REASON,
    message=(
        "The handoff failed, because the prompt's blocks could not be read from the prefill pool: it has stopped, "
        "cannot be reached, or has let their lease run out. It is safe to retry."
    ),
    retryable=True,
)
_READ_STALLED = RequestError(
    code=STOP_REASON,
    message="The handoff failed, because the prefill pool did not send the blocks in time. It is safe to retry.",
    retryable=True,
)


class PoolScheduler(StoppingScheduler):
    """A mixin over vLLM's scheduler, for either pool. Its side of the connector finds the faults, and this acts."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._side = self.connector.connector_scheduler  # A PrefillSide or a DecodeSide.

    def staging_usage(self) -> float:
        return self._side.staging_usage()

    def add_request(self, request: Request) -> None:
        refusal = self._side.screen(request)
        super().add_request(request)
        if refusal is None or request.abort_immediately:
            return
        # A refused request has lost its parameters, so this pool computes its prompt unless it is aborted.
        self._report_refusal(request, refusal)
        if refusal.is_lasting or self.options.guard == "abort":
            self._abort_refused(request, refusal)
        else:
            self.guard_counts[metrics.RECOMPUTED] += 1

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if self.options.role == "prefill":
            return super().update_from_output(scheduler_output, model_runner_output)

        awaited_ids = set(self._side.arrivals)
        if model_runner_output.kv_connector_output is not None:
            # This must come first, because vLLM publishes the blocks of a finished load in the prefix cache.
            self._verify_arrivals(model_runner_output.kv_connector_output)
        for request_id in self._side.stalled_request_ids():
            # No mode computes the prompt here, because the read may yet write to its blocks.
            logger.error("The handoff of request %s has stalled; check the prefill pool, and the link.", request_id)
            self._fail_handoff(self.requests[request_id], _READ_STALLED)

        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if ended_ids := awaited_ids - self._side.arrivals.keys():
            self._explain_failed_reads(outputs, ended_ids)
        return outputs

    def _verify_arrivals(self, output: KVConnectorOutput) -> None:
        """In every mode, because a prefill pool that is short of staging blocks may have reused them."""
        for request_id, arrival in self._side.take_arrived(output).items():
            fault = arrival.first_fault(self.parallel_config.tensor_parallel_size)
            if fault is None:
                self.guard_counts[metrics.VERIFIED] += arrival.count_received_blocks()
            else:
                self._handle_bad_arrival(self.requests[request_id], Refusal(fault))

    def _handle_bad_arrival(self, request: Request, refusal: Refusal) -> None:
        self._report_refusal(request, refusal)
        if self.options.guard == "abort":
            self._abort_refused(request, refusal)
        else:
            self.discard_load(request)
            self.guard_counts[metrics.RECOMPUTED] += 1

    def _explain_failed_reads(self, outputs: dict[int, EngineCoreOutputs], request_ids: set[str]) -> None:
        """vLLM itself ends a request whose read has failed, but gives the client no cause. Its log has NIXL's error."""
        for client_outputs in outputs.values():
            for output in client_outputs.outputs:
                is_unexplained = output.finish_reason == FinishReason.ERROR and output.error is None
                if is_unexplained and output.request_id in request_ids:
                    output.stop_reason = STOP_REASON
                    output.error = _READ_FAILED
                    self.guard_counts[metrics.ABORTED] += 1

    def _report_refusal(self, request: Request, refusal: Refusal) -> None:
        self.guard_counts[metrics.VIOLATIONS[HANDOFF]] += 1
        logger.error(
            "Cache guard (%s): request %s broke rule '%s'. %s",
            self.options.guard,
            request.request_id,
            HANDOFF,
            refusal.reason,
        )

    def _abort_refused(self, request: Request, refusal: Refusal) -> None:
        message = f"The cache guard stopped this request at its handoff. {refusal.reason}"
        error = RequestError(code=STOP_REASON, message=message, retryable=not refusal.is_lasting)
        self._fail_handoff(request, error)

    def _fail_handoff(self, request: Request, error: RequestError) -> None:
        self.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)
        self.guard_counts[metrics.ABORTED] += 1
        self.report_stop(request, error)


class GuardedPoolScheduler(PoolScheduler, GuardedScheduler):
    """A pool's scheduler with the guard on."""


class PoolAsyncScheduler(PoolScheduler, AsyncScheduler):
    """With the guard off, under vLLM's asynchronous scheduling."""


class GuardedPoolAsyncScheduler(GuardedPoolScheduler, AsyncScheduler):
    """With the guard on, under vLLM's asynchronous scheduling."""
