"""The order of the work, and its time limit."""

import contextlib
import importlib.util
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from engine_ext.tuning.benches.attention import AttentionBench
from engine_ext.tuning.benches.bench import Bench
from engine_ext.tuning.benches.experts import ExpertsBench
from engine_ext.tuning.benches.int4 import Int4Bench
from engine_ext.tuning.builds import Compiler
from engine_ext.tuning.search import Effort, best_tiers, table_entries
from engine_ext.tuning.timing import copy_bandwidth
from gpu_checks import correctness, guard, peers
from gpu_checks.plan import FULL, REHEARSAL, Suite
from gpu_checks.report import GpuReport, Mode
from quant_methods.kernels.tuning.tiles import gpu_of

from rig.pretend import bare

_USABLE_SHARE = 0.9  # The rest of the time is for imports, and for a call that a signal cannot interrupt.


class OutOfTime(BaseException):
    """It is not an Exception, so that `Report.attempt` does not take it for a kernel's failure."""


@contextlib.contextmanager
def _time_limit(minutes: float | None) -> Iterator[None]:
    def stop(*_: Any) -> None:
        raise OutOfTime

    signal.signal(signal.SIGALRM, stop)
    if minutes is not None:
        signal.setitimer(signal.ITIMER_REAL, 60 * minutes * _USABLE_SHARE)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def run(mode: Mode, rehearsal: bool, only: str, minutes: float | None, folder: Path) -> int:
    """Writes the report into the folder, and returns the exit status."""
    if rehearsal:
        from rig.pretend import pretend_gpu

        pretend_gpu.install()
    elif not torch.cuda.is_available():
        sys.exit("torch finds no NVIDIA GPU here; to rehearse without one, add --interpret.")
    has_vllm = importlib.util.find_spec("vllm") is not None
    if mode == "engine" and not has_vllm:
        sys.exit("--engine needs vLLM; run: pip install .")
    whole_plan = REHEARSAL if rehearsal else FULL
    plan = whole_plan.narrowed(only, for_engines=mode == "engine")
    report = GpuReport(mode, gpu_of(torch.device("cuda", 0)), rehearsal, folder)
    try:
        with _time_limit(minutes), report.attempt("the run"):
            _work(report, plan, has_vllm)
    except OutOfTime:
        report.record("ending in time", "The rest did not run. Raise --minutes, or divide the work with --only.")
    finally:
        report.save()
    return 1 if report.failures else 0


def _work(report: GpuReport, plan: Suite, has_vllm: bool) -> None:
    if has_vllm:
        with report.attempt("importing vLLM", required=report.mode == "engine"):
            report.has_stand_ins = bare.install(pretend=plan.rehearsal)
    if report.mode == "engine":
        from gpu_checks import engine  # It imports vLLM, which must come after `bare.install`.

        engine.check(report, plan)
    else:
        _work_on_kernels(report, plan, has_vllm)


def _work_on_kernels(report: GpuReport, plan: Suite, has_vllm: bool) -> None:
    report.bandwidth = copy_bandwidth(plan.cache_bytes)
    with Compiler(report.gpu) as compiler:
        if report.mode == "check":
            correctness.check(report, plan, compiler)
            guard.measure(report, plan)
        kernels: list[tuple[Any, dict[str, Any]]] = [
            (AttentionBench, plan.attention),
            (Int4Bench, plan.int4_attention),
            (ExpertsBench, plan.experts),
        ]
        for make_bench, shapes in kernels:
            for model, shape in shapes.items():
                with report.attempt(f"{model}: {shape.name}"):
                    _time_kernel(report, model, make_bench(plan, shape), compiler, has_vllm)
                torch.cuda.empty_cache()  # The bench is gone by now, and the next one needs its memory.


def _time_kernel(report: GpuReport, model: str, bench: Bench, compiler: Compiler, has_vllm: bool) -> None:
    effort = Effort(rounds=0)
    if report.mode == "tune":
        effort = Effort(rounds=1, max_neighbours=1) if report.rehearsal else Effort()
    tiers = best_tiers(report, bench, compiler, effort)
    if tiers != bench.tiers(report.gpu):
        report.table["beats"].pop(bench.shape.name, None)  # Those wins belonged to other tiles.
    report.table["tiles"][bench.shape.name] = table_entries(tiers)
    if report.mode == "check":
        peers.compare(report, model, bench, tiers, has_vllm)
