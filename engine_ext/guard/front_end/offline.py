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

from engine_ext.extend.replacing import Stock, wrap
from engine_ext.guard.messages import BLOCK_FAILED, STOP_REASON


def install() -> None:
    _keep_pooling_errors()
    wrap(PluginWithIOProcessorPlugins, "post_process_offline", _keep_error_from_plugin)
    wrap(ScoringRequestOutput, "from_base", _score_as_nan)
    wrap(BeamSearchOfflineMixin, "_beam_search_step", _end_stopped_searches)


def _keep_pooling_errors() -> None:
    """vLLM drops the scheduler's error from a pooling model's output, so this puts it back.

    It is always the guard's own error, since no pool serves a pooling model. This does without `wrap`, whose extra
    call every output of every step would pay for.
    """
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


def _is_stopped(output: PoolingRequestOutput) -> bool:
    return output.error is not None and output.error.code == STOP_REASON


def _keep_error_from_plugin(stock: Stock, processor: Any, ctx: Any) -> list[PoolingRequestOutput]:
    """An IO processor plugin makes one result of a prompt's several outputs, and does not look for errors in them."""
    for output in ctx.outputs:
        if _is_stopped(output):
            return [output]
    return stock(processor, ctx)


def _score_as_nan(stock: Stock, request_output: PoolingRequestOutput) -> ScoringRequestOutput:
    """vLLM gives a failed pair the score 0.0, which a sound pair can have too."""
    scored = stock(request_output)
    if _is_stopped(request_output):
        scored.outputs.score = math.nan
    return scored


def _end_stopped_searches(stock: Stock, llm: BeamSearchOfflineMixin, instances_batch: list[Any], **kwargs: Any) -> bool:
    """`stock` takes one step of each prompt's search. It ends a search at an abort, but not at an error."""
    unfinished_searches = [search for search in instances_batch if search.beams]
    llm_with_aborts = _StopsAsAborts(llm)
    have_all_ended = stock(llm_with_aborts, instances_batch, **kwargs)
    if llm_with_aborts.has_seen_a_stop:
        for search in unfinished_searches:
            _mark_as_stopped_if_aborted(search.completed)
    return have_all_ended


class _StopsAsAborts:
    """Stands in for an `LLM` during one step of a beam search, and reports each stopped request as aborted."""

    def __init__(self, llm: BeamSearchOfflineMixin) -> None:
        self.llm = llm
        self.has_seen_a_stop = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.llm, name)

    def _render_and_run_requests(self, *args: Any, **kwargs: Any) -> list[RequestOutput]:
        results = self.llm._render_and_run_requests(*args, **kwargs)
        for result in results:
            completion = result.outputs[0]
            if completion.stop_reason == STOP_REASON:
                completion.finish_reason = "abort"
                self.has_seen_a_stop = True
        return results


def _mark_as_stopped_if_aborted(beams: list[Any]) -> None:
    """Marks even a beam that had ended before the stop. It may rank first, but a whole search might have beaten it."""
    if any(beam.finish_reason == "abort" for beam in beams):
        for beam in beams:
            beam.finish_reason = "error"
            beam.stop_reason = STOP_REASON
