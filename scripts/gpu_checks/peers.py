"""snug's kernels beside every peer that runs here, and beside the targets.

A peer is another kernel for the same work. Its function takes the bench and a stack for its cleanup, and returns a
launcher. A peer that cannot run is reported, but fails nothing.
"""

import contextlib
import functools
from typing import Any

from engine_ext.tuning.benches.attention import AttentionBench
from engine_ext.tuning.benches.bench import COPY, TOLERANCE, Bench, Launcher, Work, measure
from engine_ext.tuning.benches.int4 import FP8, Int4Bench
from gpu_checks import attention_peers, expert_peers
from gpu_checks.report import GpuReport
from quant_methods.kernels.tuning.tiles import Tiers

_PEER_TOLERANCE = 0.25  # Some peers round the query to FP8. A peer that is called wrongly is off by 1 or more.


def _start_peers(report: GpuReport, bench: Bench, has_vllm: bool, stack: contextlib.ExitStack) -> dict[str, Launcher]:
    if isinstance(bench, Int4Bench):  # No other kernel reads its cache.
        return {}
    module: Any = attention_peers if isinstance(bench, AttentionBench) else expert_peers
    peers = dict(module.IN_TORCH)
    if has_vllm:
        peers |= module.IN_VLLM
    launchers = {}
    for name, peer in peers.items():
        with report.attempt(f"{name} for {bench.shape.name}", required=False):
            launchers[name] = peer(bench, stack)
    return launchers


def _describe_targets(work: Work, our_time: float, peer_times: dict[str, float], share_of_copy: float) -> str:
    outcomes = []
    for name, target in work.targets.items():
        if name == COPY:
            reached = share_of_copy
        else:
            gains = [time / our_time for peer, time in peer_times.items() if peer.endswith(name)]
            reached = min(gains, default=0)
        if not reached:
            outcome = "unmeasured"
        elif reached >= target:
            outcome = f"met at {reached:.2f}"
        else:
            outcome = f"MISSED at {reached:.2f}"
        outcomes.append(f"{target}x {name} {outcome}")
    return "; ".join(outcomes)


def compare(report: GpuReport, model: str, bench: Bench, tiers: Tiers[Any], has_vllm: bool) -> None:
    """Adds a row to the report for each size of work. Times are in microseconds."""
    our_launcher = functools.partial(bench.launcher, tiers=tiers)
    with contextlib.ExitStack() as stack:
        peer_launchers = _start_peers(report, bench, has_vllm, stack)
        for work in bench.work():
            our_time = measure(bench, work, our_launcher, TOLERANCE)
            peer_times = {}
            for name, launcher in peer_launchers.items():
                with report.attempt(f"{name} for {bench.shape.name} at {work.label}", required=False):
                    peer_times[name] = measure(bench, work, launcher, _PEER_TOLERANCE)
            if isinstance(bench, Int4Bench):
                peer_times[FP8] = bench.time_in_fp8(work, report.gpu)
            share_of_copy = 1e6 * work.nbytes / our_time / report.bandwidth
            row = {
                **work.label,
                "snug µs": our_time,
                "share of copy": share_of_copy,
                "targets": _describe_targets(work, our_time, peer_times, share_of_copy),
                **{f"{name} µs": time for name, time in peer_times.items()},
            }
            report.add(f"{model}: {bench.shape.name}", row)
