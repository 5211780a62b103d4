"""Checks and tunes the kernels at a model's shapes, on one GPU and with no engine."""

import time
from typing import Any

import torch

from engine_ext.tuning.benches.attention import AttentionBench
from engine_ext.tuning.benches.bench import Bench, check_case
from engine_ext.tuning.benches.experts import ExpertsBench
from engine_ext.tuning.benches.int4 import Int4Bench
from engine_ext.tuning.builds import Compiler
from engine_ext.tuning.cases.attention import AttentionShape
from engine_ext.tuning.cases.experts import ExpertShape
from engine_ext.tuning.cases.int4 import Int4Shape
from engine_ext.tuning.plan import Plan
from engine_ext.tuning.report import Report
from engine_ext.tuning.search import Effort, best_tiers, table_entries
from quant_methods.kernels.tuning.tiles import gpu_of

_BENCHES: dict[type, Any] = {AttentionShape: AttentionBench, Int4Shape: Int4Bench, ExpertShape: ExpertsBench}


def tune_kernels(report: Report, plan: Plan, shapes: list[Any], deadline: float) -> tuple[Report, str, dict[str, Any]]:
    """Returns the report with more in it, the GPU's name, and the tiers of each shape at which nothing went wrong."""
    gpu = gpu_of(torch.device("cuda", 0))
    tiers_by_shape = {}
    with Compiler(gpu) as compiler:
        for index, shape in enumerate(shapes):
            report.say(f"checking and tuning {shape.name}")
            now = time.monotonic()
            effort = Effort(deadline=now + (deadline - now) / (len(shapes) - index))
            with report.attempt(shape.name):
                entries = _tune(report, _BENCHES[type(shape)](plan, shape), compiler, effort)
            if shape.name in report.passed:
                tiers_by_shape[shape.name] = entries
            torch.cuda.empty_cache()  # The bench is gone by now, and the next one needs its memory.
    return report, gpu.name, tiers_by_shape


def _tune(report: Report, bench: Bench, compiler: Compiler, effort: Effort) -> list[dict[str, Any]]:
    tiers = best_tiers(report, bench, compiler, effort)
    for tile in dict.fromkeys(tiers.tiles):
        for case in bench.edge_cases(tile):
            check_case(case)
    return table_entries(tiers)
