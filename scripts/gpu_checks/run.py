"""The order of the work, and its time limit."""

import importlib.util
import signal
import sys
from pathlib import Path
from typing import Any

import torch

from gpu_checks import correctness, guard, peers, search
from gpu_checks.attention import AttentionBench
from gpu_checks.builds import Compiler
from gpu_checks.experts import ExpertsBench
from gpu_checks.plan import FULL, REHEARSAL, Plan
from gpu_checks.report import Report
from gpu_checks.timing import copy_bandwidth
from quant_methods.kernels.tuning.tiles import gpu_of

from rig.pretend import bare

_MARGIN = 0.9  # The rest of the time is for imports, and for a call that a signal cannot interrupt.


class OutOfTime(BaseException):
    """Not an Exception, so that it passes for no kernel's failure."""


def _stop(*_: Any) -> None:
    raise OutOfTime


def run(mode: str, interpret: bool, only: str, minutes: float, folder: Path) -> int:
    if interpret:
        from rig.pretend import pretend_gpu

        pretend_gpu.install()
    elif not torch.cuda.is_available():
        sys.exit("torch finds no NVIDIA GPU here; to rehearse without one, add --interpret.")
    has_vllm = importlib.util.find_spec("vllm") is not None
    if mode == "engine" and not has_vllm:
        sys.exit("--engine needs vLLM; run: pip install .")
    plan = (REHEARSAL if interpret else FULL).narrowed(only, mode == "engine")
    report = Report(mode, gpu_of(torch.device("cuda", 0)), interpret, folder)
    signal.signal(signal.SIGALRM, _stop)
    signal.setitimer(signal.ITIMER_REAL, 60 * minutes * _MARGIN)
    try:
        with report.attempt("the run"):
            if has_vllm:
                with report.attempt("importing vLLM", required=mode == "engine"):
                    report.has_stand_ins = bare.install(interpret)
            if mode == "engine":
                from gpu_checks import engine

                engine.check(report, plan)
            else:
                _kernels(report, plan, has_vllm)
    except OutOfTime:
        report.record("ending in time", "The rest did not run. Raise --minutes, or divide the work with --only.")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        report.save()
    return int(report.has_failed)


def _kernels(report: Report, plan: Plan, has_vllm: bool) -> None:
    report.bandwidth = copy_bandwidth(plan.pool_bytes)
    with Compiler(report.gpu, plan) as compiler:
        if report.mode == "check":
            correctness.check(report, plan, compiler)
            guard.measure(report, plan)
        for kind, shapes in ((AttentionBench, plan.attention), (ExpertsBench, plan.experts)):
            for model, shape in shapes.items():
                with report.attempt(f"{model}: {shape.name}"):
                    bench = kind(plan, shape)
                    tiers = search.best_tiers(report, bench, compiler)
                    if report.mode == "check":
                        peers.compare(report, model, bench, tiers, has_vllm)
                    del bench
                torch.cuda.empty_cache()
