"""How a scheduler tells its front end that it has stopped a request, and what it has counted."""

from collections import Counter
from typing import Any

import torch
from vllm.outputs import RequestError
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.request import Request

from engine_ext.guard import metrics
from engine_ext.guard.messages import STOP_REASON
from quant_methods.options import read_options


class StoppingScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.options = read_options(self.vllm_config.additional_config)
        self.guard_counts: Counter[str] = Counter()
        self._stopped: list[tuple[Request, RequestError]] = []

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        stats = super().make_stats(*args, **kwargs)
        if stats is not None:
            metrics.attach(stats, self.guard_counts, self.staging_usage())
        return stats

    def staging_usage(self) -> float:
        """A prefill pool overrides this."""
        return 0

    def discard_load(self, request: Request) -> None:
        """A request that waits for a connector keeps its blocks until the load has ended, and then starts afresh."""
        request.num_computed_tokens = 0
        self._refresh_queued_workload(request)
        self.failed_recving_kv_req_ids.add(request.request_id)

    def report_stop(self, request: Request, error: RequestError) -> None:
        """For a request that has been finished. Its error leaves with the next outputs that vLLM builds."""
        self._stopped.append((request, error))

    def _emit_dropped_streaming_updates(self, outputs: dict[int, list[EngineCoreOutput]]) -> None:
        """Here vLLM begins a step's outputs. One that is added after it has packed their logprobs breaks the batch."""
        super()._emit_dropped_streaming_updates(outputs)
        for request, error in self._stopped:
            outputs[request.client_index].append(_error_output(request, error))
        self._stopped.clear()


def _error_output(request: Request, error: RequestError) -> EngineCoreOutput:
    """`AsyncLLM` raises the error. `LLMEngine` passes on the two reasons."""
    return EngineCoreOutput(
        request_id=request.request_id,
        new_token_ids=[],
        pooling_output=torch.empty(0) if request.pooling_params else None,
        finish_reason=FinishReason.ERROR,
        stop_reason=STOP_REASON,
        events=request.take_events(),
        trace_headers=request.trace_headers,
        error=error,
    )
