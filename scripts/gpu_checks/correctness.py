"""Every kernel against its reference: launched, and then replayed from a graph on other inputs."""

from functools import partial
from typing import Any

from gpu_checks.builds import Cases, Compiler
from gpu_checks.plan import Plan
from gpu_checks.report import Report
from gpu_checks.timing import capture

from rig.kernels.kernel_cases import random_attention_cases, random_expert_cases, random_guard_cases, random_int4_cases


def _check_case(case: Any) -> None:
    case.fill()
    graph = capture([case.launch])  # This also launches it once, outside the graph.
    case.check()
    case.fill()  # The replay passes only if the kernel reads its lengths on the device.
    graph.replay()
    case.check()


def check(report: Report, plan: Plan, compiler: Compiler) -> None:
    kinds: dict[str, Cases] = {"guard": partial(random_guard_cases, every=13 if plan.rehearsal else 1)}
    if plan.attention:
        kinds["attention"] = partial(random_attention_cases, report.gpu, repeats=plan.repeats)
    if plan.int4_attention:
        kinds["4-bit attention"] = partial(random_int4_cases, report.gpu, repeats=plan.repeats)
    if plan.experts:
        kinds["experts"] = partial(random_expert_cases, report.gpu, repeats=plan.repeats)
    for kind, cases in kinds.items():
        report.say(f"checking {kind}")
        compiler.prepare(cases)
        for name, case in cases(device="cuda"):
            with report.attempt(name):
                _check_case(case)
