"""snug's mixins over whichever class vLLM, or the user, has chosen.

vLLM passes classes between processes by name, so a name here says how to build its class:
`engine_ext.extend.subclasses.GuardedWorker+vllm/v1/worker/gpu_worker/Worker`. Several mixins are joined by `+` too.
"""

import functools
import pkgutil

_MIXINS = {
    "ReportingWorker": "engine_ext.loading.report",
    "GuardedWorker": "engine_ext.guard.worker.worker",
    "RecordingRunner": "engine_ext.guard.worker.worker",
    "GuardedScheduler": "engine_ext.guard.scheduler.scheduler",
    "GatheringExecutor": "engine_ext.guard.executor",
    "TaggingPool": "engine_ext.guard.scheduler.allocation",
    "TaggingManager": "engine_ext.guard.scheduler.allocation",
    "FailingResponses": "engine_ext.guard.front_end.responses",
    "PrefillWorker": "engine_ext.handoff.prefill.worker",
    "PoolScheduler": "engine_ext.handoff.scheduler",
}


def is_extended(name: str) -> bool:
    return name.startswith(f"{__name__}.")


def extended_name(mixin: str, base: str | type) -> str:
    if not isinstance(base, str):
        base = f"{base.__module__}.{base.__qualname__}"
    return base if is_extended(base) else f"{__name__}.{mixin}+{base.replace('.', '/')}"


@functools.cache
def extended(mixin: str, base: type) -> type:
    name = extended_name(mixin, base).rpartition(".")[2]
    parts = [pkgutil.resolve_name(f"{_MIXINS[part]}:{part}") for part in mixin.split("+")]
    return type(name, (*parts, base), {"__module__": __name__})


def extend_instance(instance: object, mixin: str) -> None:
    """For an object that vLLM builds with no hook."""
    stock: type = type(instance)
    instance.__class__ = extended(mixin, stock)


def __getattr__(name: str) -> type:
    mixin, _, base = name.rpartition("+")
    if not _MIXINS.keys() >= set(mixin.split("+")):
        raise AttributeError(name)
    return extended(mixin, pkgutil.resolve_name(base.replace("/", ".")))
