"""Every kernel against its reference: launched, and then replayed from a graph on other inputs."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from engine_ext.tuning.benches.bench import check_case
from engine_ext.tuning.builds import Compiler, build
from gpu_checks.plan import Suite
from gpu_checks.report import GpuReport
from quant_methods.kernels.tuning.tiles import Gpu

from rig.kernels.kernel_cases import random_attention_cases, random_expert_cases, random_guard_cases, random_int4_cases

Cases = Callable[..., Iterator[tuple[str, Any]]]  # Takes a device, and yields each case with its name.


def _build_nth_case(gpu: Gpu, cases: Cases, index: int) -> None:
    """The cases are seeded, so a process can make its own, without their memory."""
    _, case = next(islice(cases(device="meta"), index, None))
    build(gpu, case)


def check(report: GpuReport, plan: Suite, compiler: Compiler) -> None:
    kinds: dict[str, Cases] = {"guard": partial(random_guard_cases, every=13 if plan.rehearsal else 1)}
    if plan.attention:
        kinds["attention"] = partial(random_attention_cases, report.gpu, repeats=plan.repeats)
    if plan.int4_attention:
        kinds["4-bit attention"] = partial(random_int4_cases, report.gpu, repeats=plan.repeats)
    if plan.experts:
        kinds["experts"] = partial(random_expert_cases, report.gpu, repeats=plan.repeats)
    for kind, cases in kinds.items():
        report.say(f"checking {kind}")
        max_cases = 1 if plan.rehearsal else None  # The interpreter has no use for the builds.
        num_cases = len(list(islice(cases(device="meta"), max_cases)))
        compiler.run(_build_nth_case, [(cases, index) for index in range(num_cases)])
        for name, case in cases(device="cuda"):
            with report.attempt(name):
                check_case(case)
