"""What `LLM` and `LLMEngine` return for a stopped request. They raise nothing, so the rest of its batch is kept.

Each wrapper acts only on an output that carries the guard's stop reason.
"""

import functools
import math
from typing import Any

from vllm.entrypoints.generate.beam_search.offline import BeamSearchOfflineMixin
from vllm.entrypoints.pooling.pooling.io_processor import PluginWithIOProcessorPlugins
from vllm.outputs import PoolingRequestOutput, RequestOutput, ScoringRequestOutput
from vllm.v1.engine.output_processor import RequestState

from engine_ext.guard.messages import BLOCK_FAILED, STOP_REASON


def install() -> None:
    _keep_pooling_errors()
    _keep_errors_from_plugins()
    _score_as_nan()
    _end_beam_searches()


def _is_stopped(output: PoolingRequestOutput) -> bool:
    return output.error is not None and output.error.code == STOP_REASON


def _keep_pooling_errors() -> None:
    """vLLM drops the scheduler's error. It is always the same one, since no pool serves a pooling model."""
    stock = RequestState.make_request_output

    @functools.wraps(stock)
    def make_request_output(
        state: RequestState,
        new_token_ids: list[int],
        pooling_output: Any,
        finish_reason: Any,
        stop_reason: int | str | None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        output = stock(state, new_token_ids, pooling_output, finish_reason, stop_reason, *args, **kwargs)
        if stop_reason == STOP_REASON and isinstance(output, PoolingRequestOutput):
            output.error = BLOCK_FAILED
        return output

    RequestState.make_request_output = make_request_output


def _keep_errors_from_plugins() -> None:
    """An IO processor plugin makes one result of a prompt's several outputs, and does not look for errors."""
    stock = PluginWithIOProcessorPlugins.post_process_offline

    @functools.wraps(stock)
    def post_process_offline(processor: Any, ctx: Any) -> list[PoolingRequestOutput]:
        for output in ctx.outputs:
            if _is_stopped(output):
                return [output]
        return stock(processor, ctx)

    PluginWithIOProcessorPlugins.post_process_offline = post_process_offline


def _score_as_nan() -> None:
    """vLLM gives a failed pair the score 0.0, which a sound pair can have too."""
    stock = ScoringRequestOutput.from_base

    @functools.wraps(stock)
    def from_base(request_output: PoolingRequestOutput) -> ScoringRequestOutput:
        scored = stock(request_output)
        if _is_stopped(request_output):
            scored.outputs.score = math.nan
        return scored

    ScoringRequestOutput.from_base = staticmethod(from_base)


class _StopsAsAborts:
    """An `LLM` as one step of a beam search sees it. vLLM ends one prompt's search at an abort, but not at an error."""

    def __init__(self, llm: BeamSearchOfflineMixin) -> None:
        self.llm = llm
        self.has_stopped = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.llm, name)

    def _render_and_run_requests(self, *args: Any, **kwargs: Any) -> list[RequestOutput]:
        results = self.llm._render_and_run_requests(*args, **kwargs)
        for result in results:
            completion = result.outputs[0]
            if completion.stop_reason == STOP_REASON:
                completion.finish_reason = "abort"
                self.has_stopped = True
        return results


def _end_beam_searches() -> None:
    stock = BeamSearchOfflineMixin._beam_search_step

    @functools.wraps(stock)
    def beam_search_step(llm: BeamSearchOfflineMixin, instances_batch: list[Any], **kwargs: Any) -> bool:
        searching = [instance for instance in instances_batch if instance.beams]
        view = _StopsAsAborts(llm)
        has_ended = stock(view, instances_batch, **kwargs)
        if view.has_stopped:
            for instance in searching:
                _mark_if_aborted(instance.completed)
        return has_ended

    BeamSearchOfflineMixin._beam_search_step = beam_search_step


def _mark_if_aborted(beams: list[Any]) -> None:
    """Also those that had ended before the stop: they may rank first, but a whole search might have beaten them."""
    if any(beam.finish_reason == "abort" for beam in beams):
        for beam in beams:
            beam.finish_reason = "error"
            beam.stop_reason = STOP_REASON
