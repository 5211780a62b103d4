"""snug's kernels beside every peer that runs here, and beside the targets."""

import contextlib
import functools
from typing import Any

from gpu_checks import attention_peers, expert_peers
from gpu_checks.attention import AttentionBench
from gpu_checks.bench import COPY, Bench, Work, measure
from gpu_checks.report import Report
from gpu_checks.search import TOLERANCE
from quant_methods.kernels.tuning.tiles import Tiers

_PEER_TOLERANCE = 0.25  # Some round the query to FP8. A peer that is called wrongly is off by 1 or more.


def _outcomes(work: Work, ours: float, times: dict[str, float], share: float) -> str:
    outcomes = []
    for name, target in work.targets.items():
        found = (
            share if name == COPY else min((t / ours for peer, t in times.items() if peer.endswith(name)), default=0)
        )
        verdict = "unmeasured" if not found else f"{'met' if found >= target else 'MISSED'} at {found:.2f}"
        outcomes.append(f"{target}x {name} {verdict}")
    return "; ".join(outcomes)


def compare(report: Report, model: str, bench: Bench, tiers: Tiers[Any], has_vllm: bool) -> None:
    """A peer takes the bench and a stack for its cleanup, and gives a launcher."""
    kind: Any = attention_peers if isinstance(bench, AttentionBench) else expert_peers
    with contextlib.ExitStack() as stack:
        launchers = {}
        for name, peer in (kind.IN_TORCH | (kind.IN_VLLM if has_vllm else {})).items():
            with report.attempt(f"{name} for {bench.shape.name}", required=False):
                launchers[name] = peer(bench, stack)
        for work in bench.work():
            ours, times = measure(bench, work, functools.partial(bench.launcher, tiers=tiers), TOLERANCE), {}
            for name, launcher in launchers.items():
                with report.attempt(f"{name} for {bench.shape.name} at {work.label}", required=False):
                    times[name] = measure(bench, work, launcher, _PEER_TOLERANCE)
            share = 1e6 * work.nbytes / ours / report.bandwidth
            row = work.label | {"snug µs": ours, "share of copy": share, "targets": _outcomes(work, ours, times, share)}
            report.add(f"{model}: {bench.shape.name}", row | {f"{name} µs": time for name, time in times.items()})
