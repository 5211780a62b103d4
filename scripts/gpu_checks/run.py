"""The order of the work, and its time limit."""

import contextlib
import importlib.util
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from gpu_checks import correctness, guard, peers, search
from gpu_checks.attention import AttentionBench
from gpu_checks.bench import Bench
from gpu_checks.builds import Compiler
from gpu_checks.experts import ExpertsBench
from gpu_checks.int4_attention import Int4Bench
from gpu_checks.plan import FULL, REHEARSAL, Plan
from gpu_checks.report import Mode, Report
from gpu_checks.timing import copy_bandwidth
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
    report = Report(mode, gpu_of(torch.device("cuda", 0)), rehearsal, folder)
    try:
        with _time_limit(minutes), report.attempt("the run"):
            _work(report, plan, has_vllm)
    except OutOfTime:
        report.record("ending in time", "The rest did not run. Raise --minutes, or divide the work with --only.")
    finally:
        report.save()
    return 1 if report.failures else 0


def _work(report: Report, plan: Plan, has_vllm: bool) -> None:
    if has_vllm:
        with report.attempt("importing vLLM", required=report.mode == "engine"):
            report.has_stand_ins = bare.install(pretend=plan.rehearsal)
    if report.mode == "engine":
        from gpu_checks import engine  # It imports vLLM, which must come after `bare.install`.

        engine.check(report, plan)
    else:
        _work_on_kernels(report, plan, has_vllm)


def _work_on_kernels(report: Report, plan: Plan, has_vllm: bool) -> None:
    report.bandwidth = copy_bandwidth(plan.cache_bytes)
    with Compiler(report.gpu, plan) as compiler:
        if report.mode == "check":
            correctness.check(report, plan, compiler)
            guard.measure(report, plan)
        kernels = [(AttentionBench, plan.attention), (Int4Bench, plan.int4_attention), (ExpertsBench, plan.experts)]
        for make_bench, shapes in kernels:
            for model, shape in shapes.items():
                with report.attempt(f"{model}: {shape.name}"):
                    _time_kernel(report, model, make_bench(plan, shape), compiler, has_vllm)
                torch.cuda.empty_cache()  # The bench is gone by now, and the next one needs its memory.


def _time_kernel(report: Report, model: str, bench: Bench, compiler: Compiler, has_vllm: bool) -> None:
    tiers = search.best_tiers(report, bench, compiler)
    if report.mode == "check":
        peers.compare(report, model, bench, tiers, has_vllm)
