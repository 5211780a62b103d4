"""Steps of decode in a real engine with snug's defaults, in this process."""

import contextlib
import statistics
import sys
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from vllm import SamplingParams

from guard_costs.stopwatch import Stopwatch

from rig.engines import Traffic, start
from rig.models.checkpoints import random_tokens

ROUNDS = 10


@contextlib.contextmanager
def _decoding(llm: Any, batch: int, context: int, steps: int, is_forced: bool = False) -> Iterator[Any]:
    """Lengths differ by a few tokens, so that the requests do not all fill a block in the same step.

    With `is_forced`, each request repeats one token. Engines that round differently then still use the same experts.
    """
    traffic = Traffic(llm)
    max_tokens = steps + batch * context // 256 + 64
    for request in range(batch):
        prompt = random_tokens(request, context - 7 * request % 64)
        allowed = prompt[:1] if is_forced else None
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, allowed_token_ids=allowed)
        traffic.add(str(request), prompt, params)
    while len(traffic.outputs) < batch:
        traffic.step()
    traffic.step(4)
    yield traffic
    assert len(traffic.scheduler.running) == batch
    traffic.engine.abort_request(list(traffic.ids))
    traffic.finish()


def _step(traffic: Any) -> float:
    started = perf_counter()
    traffic.step()
    return perf_counter() - started


def _start(model: str, options: dict[str, str] | None) -> Any:
    return start(model, options, defaults={}, disable_log_stats=False)


def share(model: str, batches: list[int], context: int, steps: int) -> dict[str, Any]:
    """Over answers of `steps` tokens, their last audit included. So are the CPU's kernels, and the stopwatch itself."""
    results = {}
    watch = Stopwatch()
    with _start(model, None) as llm:
        core = llm.llm_engine.engine_core.engine_core
        watch.attach(core.scheduler, core.model_executor.driver_worker.worker)
        for batch in batches:
            with _decoding(llm, batch, context, steps) as traffic:
                watch.reset()
                started = perf_counter()
                traffic.step(steps)
            total = perf_counter() - started  # An abort has the same audit as any other ending.
            parts = {part: watch.seconds[part] for part in ("scheduler", "worker", "front end", "metrics")}
            results[f"batch {batch}"] = {
                "step, ms": round(1e3 * total / steps, 1),
                **{f"{part}, µs": round(1e6 * seconds / steps) for part, seconds in parts.items()},
                "share, %": round(100 * sum(parts.values()) / total, 3),
            }
    return results


def spread(ratios: list[float]) -> dict[str, float]:
    error = 2.26 * statistics.stdev(ratios) / len(ratios) ** 0.5  # Student's t, for ten rounds.
    found = {"mean": statistics.mean(ratios), "95% within": error, "lowest": min(ratios), "highest": max(ratios)}
    return {name: round(value, 4) for name, value in found.items()}


def interleaved(
    model: str, batches: list[int], context: int, steps: int, option: str = "guard", value: str = "recompute"
) -> dict[str, Any]:
    """Two engines take the same steps in turn, since a machine's speed drifts by more than the option costs."""
    if steps < 2 * ROUNDS:
        sys.exit(f"A spread needs {2 * ROUNDS} steps or more; raise --steps.")
    results = {}
    with _start(model, {option: "off"}) as off, _start(model, {option: value}) as on:
        for batch in batches:
            load = (batch, context, steps, option == "calibration")
            with _decoding(on, *load) as with_it, _decoding(off, *load) as without:
                rounds = [_round(with_it, without, steps // ROUNDS) for _ in range(ROUNDS)]
            throughputs = [sum(off_times) / sum(on_times) for on_times, off_times in rounds]
            p95s = [_p95(on_times) / _p95(off_times) for on_times, off_times in rounds]
            results[f"batch {batch}"] = {
                "throughput, on / off": spread(throughputs),
                "p95 of a step, on / off": spread(p95s),
            }
    return results


def _round(on: Traffic, off: Traffic, steps: int) -> tuple[list[float], list[float]]:
    """The seconds of each engine's steps. They take turns at going first."""
    times: dict[Traffic, list[float]] = {on: [], off: []}
    for step in range(steps):
        order = (on, off) if step % 2 else (off, on)
        for traffic in order:
            times[traffic].append(_step(traffic))
    return times[on], times[off]


def _p95(times: list[float]) -> float:
    return statistics.quantiles(times, n=20, method="inclusive")[-1]
