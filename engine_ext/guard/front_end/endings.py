"""Holds each request's last output back until the scheduler clears it. scheduler/endings.py is the other half.

vLLM processes that output as it comes, with its text and its logprobs. Only handing it to the caller waits.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.output_processor import OutputProcessor, OutputProcessorOutput, RequestState
from vllm.v1.metrics.stats import IterationStats

from engine_ext.extend.subclasses import extend_instance
from engine_ext.guard.messages import CLEARANCE_ID

_FAILURES = (FinishReason.ABORT, FinishReason.ERROR)
_NOBODY = ""  # A request id. An output cannot be taken out of its batch, whose logprobs go by their place in it.


class HoldingState(RequestState):
    held_reason: FinishReason | None = None
    make_held_output: Callable[[], Any] | None = None

    def make_request_output(
        self,
        new_token_ids: list[int],
        pooling_output: Any,
        finish_reason: FinishReason | None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if finish_reason is not None:
            self.drop_held_output()
            if finish_reason not in _FAILURES:
                self.held_reason = finish_reason
                make = super().make_request_output
                self.make_held_output = partial(make, new_token_ids, pooling_output, finish_reason, *args, **kwargs)
                return None
        return super().make_request_output(new_token_ids, pooling_output, finish_reason, *args, **kwargs)

    def drop_held_output(self) -> None:
        self.held_reason = None
        self.make_held_output = None


def _is_held(state: RequestState) -> bool:
    return isinstance(state, HoldingState) and state.held_reason is not None


class HoldingOutputProcessor(OutputProcessor):
    """A held request stays unfinished to vLLM, so it can be aborted, and an offline engine goes on stepping."""

    held: dict[str, HoldingState]  # By request id.

    def add_request(self, request: EngineCoreRequest, *args: Any, **kwargs: Any) -> None:
        is_new = request.request_id not in self.request_states
        super().add_request(request, *args, **kwargs)
        if is_new and not request.resumable:  # A streaming session is audited in each step that may end a turn.
            extend_instance(self.request_states[request.request_id], HoldingState)

    def process_outputs(
        self,
        engine_core_outputs: list[EngineCoreOutput],
        engine_core_timestamp: float | None = None,
        iteration_stats: IterationStats | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> OutputProcessorOutput:
        if self.held:
            self._screen(engine_core_outputs)
        result = super().process_outputs(engine_core_outputs, engine_core_timestamp, iteration_stats, *args, **kwargs)
        if self.held:
            for output in engine_core_outputs:
                if output.request_id == CLEARANCE_ID and output.stop_reason in self.held:
                    self._release(self.held.pop(output.stop_reason), result, iteration_stats)
        return result

    def _screen(self, outputs: list[EngineCoreOutput]) -> None:
        """A failure takes the place of a held output. Tokens may follow a stop string, and are ignored."""
        for output in outputs:
            if output.request_id not in self.held:
                continue
            if output.finish_reason in _FAILURES:
                self.held.pop(output.request_id).drop_held_output()
            else:
                output.request_id = _NOBODY

    def _finish_request(self, req_state: RequestState) -> None:
        if _is_held(req_state):
            self.held[req_state.request_id] = req_state
        else:
            self.held.pop(req_state.request_id, None)
            super()._finish_request(req_state)

    def _update_stats_from_finished(self, req_state: RequestState, *args: Any, **kwargs: Any) -> None:
        if not _is_held(req_state):
            super()._update_stats_from_finished(req_state, *args, **kwargs)

    def _release(self, state: HoldingState, result: OutputProcessorOutput, stats: IterationStats | None) -> None:
        finish_reason = state.held_reason
        make_output = state.make_held_output
        state.drop_held_output()
        if make_output is None or self.request_states.get(state.request_id) is not state:
            return  # The caller has aborted it meanwhile.

        output = make_output()
        if output is not None:  # Of several samples, only the last to end may give one.
            deliver = result.request_outputs.append if state.queue is None else state.queue.put
            deliver(output)
        self._finish_request(state)
        self._update_stats_from_finished(state, finish_reason, stats)


def hold_endings(processor: OutputProcessor) -> None:
    extend_instance(processor, HoldingOutputProcessor)
    processor.held = {}
