"""What the guard, a handoff, the fit and the self-check cost."""

import re
import sys
import tempfile

from cpu_benchmark import MODEL
from figure_tables.markdown import Rows, judged, with_error
from figure_tables.run import Run

_GUARD_TARGETS = {1: 1.0, 8: 0.5}  # Percent of a step, by the batch.
_HOST_TARGET_US = 300
_READS_TARGET = 0.5  # Percent.
_TRANSFORM_TARGET = 0.97
_SELF_CHECK_TARGET_S = 3


def guard(run: Run) -> Rows:
    shares = run.json_of("guard_share", "guard_cost", "share", "--batches", *_GUARD_TARGETS)
    turns = run.json_of("guard_turns", "guard_cost", "interleaved", "--batches", *_GUARD_TARGETS, "--steps", 160)
    rows = [["Batch", "Step", "Inside the guard", "Target", "Throughput, on / off", "p95 of a step, on / off"]]
    for batch, target in _GUARD_TARGETS.items():
        inside = shares[f"batch {batch}"]
        share = judged(f"{inside['share, %']:.1f}%", inside["share, %"] <= target)
        ratios = [with_error(spread, ".3f") for spread in turns[f"batch {batch}"].values()]
        rows.append([str(batch), f"{inside['step, ms']:.0f} ms", share, f"{target:g}%", *ratios])
    return rows


def guard_host(run: Run) -> Rows:
    rows = [["Microseconds", "Scheduler", "Messages", "Worker", "All", "Target"]]
    for title, what in {"A step": "host", "A connector's load of 128k tokens": "load"}.items():
        figures = run.json_of(f"guard_{what}", "guard_cost", what)
        parts = [figures[f"{part}, µs"] for part in ("scheduler", "messages", "worker")]
        has_target = what == "host"
        total = judged(f"{sum(parts):,.0f}", not has_target or sum(parts) <= _HOST_TARGET_US)
        rows.append([title, *(f"{part:,.0f}" for part in parts), total, str(_HOST_TARGET_US) if has_target else ""])
    return rows


def guard_reads(run: Run) -> Rows:
    shares = run.json_of("guard_reads", "guard_cost", "reads")
    rows = [["Context", "Kimi K2.5", "Of that, the last audit", "GLM-5.2", "Of that, the last audit"]]
    for context in (2, 8, 128):
        row = [f"{context}k"]
        for model in ("Kimi K2.5", "GLM-5.2"):
            figures = shares[f"{model} at {context << 10}"]
            row.append(judged(f"{figures['all, %']:.2f}%", figures["all, %"] <= _READS_TARGET))
            row.append(f"{figures['last audit, %']:.2f}%")
        rows.append(row)
    return rows


def handoff(run: Run) -> Rows:
    figures = run.json_of("handoff", "handoff_cost")
    parts = [f"{figures[f'{part}, ms']:.1f} ms" for part in ("conversion", "checksums", "parameters")]
    return [
        ["First token", "Conversion", "Checksums, in both pools", "Parameters", "Added"],
        [f"{figures['first token, s']:.1f} s", *parts, f"{figures['added, %']:.2f}%"],
    ]


def start_up(run: Run) -> Rows:
    rows = [["Start", "The fit", "The self-check", "Its target"]]
    starts = {"A model's first": "auto", "A later one": "auto", "With the 4-bit cache": "snug_int4"}
    with tempfile.TemporaryDirectory() as cache:
        for number, (title, cache_dtype) in enumerate(starts.items()):
            code = f"from vllm import LLM; LLM({MODEL!r}, quantization='snug', kv_cache_dtype={cache_dtype!r})"
            variables = {"VLLM_CACHE_ROOT": cache, "VLLM_LOGGING_STREAM": "ext://sys.stdout"}
            log = run.output_of(f"start_up-{number}", sys.executable, "-c", code, **variables)
            (fit,) = re.findall(r"fit took ([\d.]+) s", log)
            (check,) = re.findall(r"checked: .*\(([\d.]+) s\)", log)
            is_met = float(check) <= _SELF_CHECK_TARGET_S
            rows.append([title, f"{fit} s", judged(f"{check} s", is_met), f"{_SELF_CHECK_TARGET_S} s"])
    return rows


def key_transform(run: Run) -> Rows:
    rows = [["Batch", "Throughput, with the transform / without", "Target"]]
    for batch, figures in run.json_of("key_transform", "calibration_cost", "--steps", 160).items():
        spread = figures["throughput, on / off"]
        cell = judged(with_error(spread, ".3f"), spread["mean"] >= _TRANSFORM_TARGET)
        rows.append([batch.removeprefix("batch "), cell, str(_TRANSFORM_TARGET)])
    return rows
