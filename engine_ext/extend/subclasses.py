"""Puts snug's mixins over whichever class vLLM, or the user, has chosen.

Over each of vLLM's own classes, a mixin has a plain subclass. Only a class that snug cannot know, such as a user's
`--worker-cls`, gets one that is built here. It has the mixin's name.
"""

import functools
import pkgutil

# The mixins, by their dotted paths. Naming them imports nothing: a front end never loads a worker.
REPORTING_WORKER = "engine_ext.loading.report.ReportingWorker"
GUARDED_WORKER = "engine_ext.guard.worker.worker.GuardedWorker"
PREFILL_WORKER = "engine_ext.handoff.prefill.worker.PrefillWorker"
GUARDED_PREFILL_WORKER = "engine_ext.handoff.prefill.worker.GuardedPrefillWorker"
GUARDED_SCHEDULER = "engine_ext.guard.scheduler.scheduler.GuardedScheduler"
POOL_SCHEDULER = "engine_ext.handoff.scheduler.PoolScheduler"
GUARDED_POOL_SCHEDULER = "engine_ext.handoff.scheduler.GuardedPoolScheduler"
GATHERING_EXECUTOR = "engine_ext.guard.executor.GatheringExecutor"
RECORDING_RUNNER = "engine_ext.guard.worker.runner.RecordingRunner"
TAGGING_MANAGER = "engine_ext.guard.scheduler.allocation.TaggingManager"

# For each class that vLLM may choose, the plain subclass of each mixin.
PLAIN_SUBCLASSES = {
    "vllm.v1.worker.gpu_worker.Worker": {
        REPORTING_WORKER: "engine_ext.cuda.extended_workers.ReportingCudaWorker",
        GUARDED_WORKER: "engine_ext.cuda.extended_workers.GuardedCudaWorker",
        PREFILL_WORKER: "engine_ext.cuda.extended_workers.PrefillCudaWorker",
        GUARDED_PREFILL_WORKER: "engine_ext.cuda.extended_workers.GuardedPrefillCudaWorker",
    },
    "engine_ext.cpu.worker.SnugCpuWorker": {
        REPORTING_WORKER: "engine_ext.cpu.extended_workers.ReportingCpuWorker",
        GUARDED_WORKER: "engine_ext.cpu.extended_workers.GuardedCpuWorker",
        PREFILL_WORKER: "engine_ext.cpu.extended_workers.PrefillCpuWorker",
        GUARDED_PREFILL_WORKER: "engine_ext.cpu.extended_workers.GuardedPrefillCpuWorker",
    },
    "vllm.v1.core.sched.scheduler.Scheduler": {  # These mixins extend it themselves.
        GUARDED_SCHEDULER: GUARDED_SCHEDULER,
        POOL_SCHEDULER: POOL_SCHEDULER,
        GUARDED_POOL_SCHEDULER: GUARDED_POOL_SCHEDULER,
    },
    "vllm.v1.core.sched.async_scheduler.AsyncScheduler": {
        GUARDED_SCHEDULER: "engine_ext.guard.scheduler.scheduler.GuardedAsyncScheduler",
        POOL_SCHEDULER: "engine_ext.handoff.scheduler.PoolAsyncScheduler",
        GUARDED_POOL_SCHEDULER: "engine_ext.handoff.scheduler.GuardedPoolAsyncScheduler",
    },
    "vllm.v1.executor.multiproc_executor.MultiprocExecutor": {
        GATHERING_EXECUTOR: "engine_ext.guard.executor.GatheringMultiprocExecutor",
    },
    "vllm.v1.executor.ray_executor_v2.RayExecutorV2": {
        GATHERING_EXECUTOR: "engine_ext.guard.ray_executor.GatheringRayExecutor",
    },
    "vllm.v1.worker.gpu.model_runner.GPUModelRunner": {
        RECORDING_RUNNER: "engine_ext.cuda.extended_runner.RecordingCudaRunner",
    },
    "vllm.v1.worker.cpu.standalone_model_runner.StandaloneCPUModelRunner": {
        RECORDING_RUNNER: "engine_ext.cpu.extended_runner.RecordingCpuRunner",
    },
    "vllm.v1.core.single_type_kv_cache_manager.FullAttentionManager": {
        TAGGING_MANAGER: "engine_ext.guard.scheduler.allocation.TaggingFullAttentionManager",
    },
    "vllm.v1.core.single_type_kv_cache_manager.SlidingWindowManager": {
        TAGGING_MANAGER: "engine_ext.guard.scheduler.allocation.TaggingSlidingWindowManager",
    },
    "vllm.v1.core.single_type_kv_cache_manager.ChunkedLocalAttentionManager": {
        TAGGING_MANAGER: "engine_ext.guard.scheduler.allocation.TaggingChunkedLocalAttentionManager",
    },
    "vllm.v1.core.single_type_kv_cache_manager.CircularBufferManager": {
        TAGGING_MANAGER: "engine_ext.guard.scheduler.allocation.TaggingCircularBufferManager",
    },
    "vllm.v1.core.single_type_kv_cache_manager.MambaManager": {
        TAGGING_MANAGER: "engine_ext.guard.scheduler.allocation.TaggingMambaManager",
    },
}


def is_extended(path: str) -> bool:
    """Whether a class's dotted path came from `subclass_path`."""
    is_plain = any(path in subclasses.values() for subclasses in PLAIN_SUBCLASSES.values())
    return is_plain or path.startswith(f"{__name__}.")


def subclass_path(mixin: str, base: str | type) -> str:
    """The dotted path by which any process finds the subclass of these two."""
    if not isinstance(base, str):
        base = _path_of(base)
    if is_extended(base):
        return base
    if base in PLAIN_SUBCLASSES:
        return PLAIN_SUBCLASSES[base][mixin]
    return f"{__name__}.{_recipe(mixin, base)}"


@functools.cache
def subclass_of(mixin: type, base: type) -> type:
    if issubclass(mixin, base):
        return mixin
    if plain := PLAIN_SUBCLASSES.get(_path_of(base), {}).get(_path_of(mixin)):
        return pkgutil.resolve_name(plain)
    # pickle looks a class up by its module and its qualified name, which leads to `__getattr__` below.
    recipe = _recipe(_path_of(mixin), _path_of(base))
    return type(mixin.__name__, (mixin, base), {"__module__": __name__, "__qualname__": recipe})


def extend_instance(instance: object, mixin: type) -> None:
    """For an object that vLLM builds with no hook."""
    stock: type = type(instance)
    instance.__class__ = subclass_of(mixin, stock)


def _path_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _recipe(mixin: str, base: str) -> str:
    """A name in this module that says how to build its class. vLLM splits a path at its last dot, so it has none."""
    return f"{mixin}+{base}".replace(".", "/")


def __getattr__(recipe: str) -> type:
    mixin, plus, base = recipe.replace("/", ".").partition("+")
    if not plus:
        raise AttributeError(recipe)
    return subclass_of(pkgutil.resolve_name(mixin), pkgutil.resolve_name(base))
