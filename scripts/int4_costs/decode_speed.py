"""Tokens a second in decode, from engines that take their steps in turn, since a machine's speed drifts."""

import contextlib
import functools
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from time import perf_counter
from typing import Any, NamedTuple

from vllm import SamplingParams

from engine_ext.cache_format.capacity import blocks_of_longest_request
from guard_costs.engine import ROUNDS, spread

from rig.engines import Traffic, start
from rig.models.checkpoints import random_tokens

_STEPS_IN_A_ROUND = 6
_STEP_TOKENS = 512  # Of prefill.
_ANSWER_TOKENS = 256  # Enough that no request ends while the others prefill, or are timed.


class _Decoder(NamedTuple):
    step: Callable[[], object]
    num_requests: int


def _fill(llm: Any, context: int) -> Any:
    """Brings as many requests into decode as the cache holds. Each repeats a token, so the engines use like experts."""
    traffic = Traffic(llm)
    cache = traffic.scheduler.kv_cache_config
    num_requests = int(blocks_of_longest_request(traffic.engine.vllm_config, cache).requests_in(cache.num_blocks - 1))
    for request in range(num_requests):
        prompt = random_tokens(request, context)
        params = SamplingParams(temperature=0, max_tokens=_ANSWER_TOKENS, ignore_eos=True, allowed_token_ids=prompt[:1])
        traffic.add(str(request), prompt, params)
    while len(traffic.outputs) < num_requests:
        traffic.step()
    return traffic


def _time_in_turn(decoders: dict[str, _Decoder]) -> dict[str, Any]:
    rates: dict[str, list[float]] = {name: [] for name in decoders}
    for _ in range(ROUNDS):
        for name, decoder in decoders.items():
            decoder.step()  # The first step after another engine's finds the processor's caches and threads cold.
            started = perf_counter()
            for _ in range(_STEPS_IN_A_ROUND):
                decoder.step()
            rates[name].append(decoder.num_requests * _STEPS_IN_A_ROUND / (perf_counter() - started))
    results: dict[str, dict[str, Any]] = {}
    for name, decoder in decoders.items():
        results[name] = {"requests": decoder.num_requests, "tokens a second": round(statistics.median(rates[name]), 1)}
        if name != "snug_int4":
            ratios = [ours / theirs for ours, theirs in zip(rates["snug_int4"], rates[name], strict=True)]
            results[name] |= {"snug_int4 over it": spread(ratios)}
    return results


@functools.cache
def _llama_cpp(model: str, context: int) -> tuple[contextlib.ExitStack, Any]:
    """An engine with one prompt in its cache. It lasts as long as the process."""
    import llama_cpp_peer as peer

    stack = contextlib.ExitStack()
    engine = stack.enter_context(peer.start(peer.converted(model), context, True, is_cache_q4_0=True))
    engine.timed_step([0], context)
    return stack, engine


def _step_llama_cpp(model: str, context: int) -> None:
    _, engine = _llama_cpp(model, context)
    engine.timed_step([0], 1)


def compare(model: str, context: int, cache_bytes: int, with_llama_cpp: bool) -> dict[str, Any]:
    limits = {
        "kv_cache_memory_bytes": cache_bytes,
        "max_model_len": context + _ANSWER_TOKENS,
        "max_num_batched_tokens": _STEP_TOKENS,
    }
    with contextlib.ExitStack() as stack:
        engines = {}
        for cache_dtype in ("fp8", "snug_int4"):
            engines[cache_dtype] = _fill(
                stack.enter_context(start(model, None, limits, kv_cache_dtype=cache_dtype)), context
            )
        when_full = _time_in_turn({name: _Decoder(traffic.step, len(traffic.ids)) for name, traffic in engines.items()})

        decoders = {}
        for name, traffic in engines.items():
            assert len(traffic.scheduler.running) == len(traffic.ids), "a request has ended, or was preempted"
            traffic.engine.abort_request(list(traffic.ids)[:-1])
            traffic.step(4)
            decoders[name] = _Decoder(traffic.step, 1)
        if with_llama_cpp:
            # In one process, the two would each have a pool of threads, and OpenMP would slow both.
            process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            step = functools.partial(_step_llama_cpp, model, context)
            decoders["llama.cpp, q4_0"] = _Decoder(lambda: process.submit(step).result(), 1)
        alone = _time_in_turn(decoders)
        assert all(traffic.scheduler.running for traffic in engines.values()), "a request has ended"
    return {"one request": alone, "a full cache": when_full}
