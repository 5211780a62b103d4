"""Which of snug's mixins go over an engine's worker, scheduler and executor. Each step is safe to repeat."""

from vllm.config import VllmConfig
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.executor.abstract import Executor

from engine_ext.extend import subclasses
from engine_ext.extend.subclasses import subclass_path
from quant_methods.options import GUARD_OFF, Options


def choose_classes(config: VllmConfig, options: Options) -> None:
    """Runs after vLLM has chosen its worker and scheduler, and extends whichever they are."""
    if options.guard != "off":
        _refuse_unguarded_features(config)

    parallel = config.parallel_config
    parallel.worker_cls = subclass_path(_worker_mixin(options), parallel.worker_cls)

    scheduler_mixin = _scheduler_mixin(options)
    if scheduler_mixin is not None:
        scheduler = config.scheduler_config
        stock = scheduler.scheduler_cls or scheduler.get_scheduler_cls()
        scheduler.scheduler_cls = subclass_path(scheduler_mixin, stock)


def choose_executor(config: VllmConfig, options: Options, stock: type) -> type:
    """A guarded engine must hear from every rank, where vLLM's own executor listens to one."""
    if options.guard != "off" and _has_remote_ranks(config):
        return resolve_obj_by_qualname(subclass_path(subclasses.GATHERING_EXECUTOR, stock))
    return stock


def _worker_mixin(options: Options) -> str:
    if options.role == "prefill":
        return subclasses.PREFILL_WORKER if options.guard == "off" else subclasses.GUARDED_PREFILL_WORKER
    return subclasses.REPORTING_WORKER if options.guard == "off" else subclasses.GUARDED_WORKER


def _scheduler_mixin(options: Options) -> str | None:
    if options.role == "both":
        return None if options.guard == "off" else subclasses.GUARDED_SCHEDULER
    return subclasses.POOL_SCHEDULER if options.guard == "off" else subclasses.GUARDED_POOL_SCHEDULER


def _has_remote_ranks(config: VllmConfig) -> bool:
    """Under an external launcher, each rank has an executor and a scheduler of its own."""
    parallel = config.parallel_config
    return parallel.world_size > 1 and parallel.distributed_executor_backend != "external_launcher"


def _can_gather_verdicts(config: VllmConfig) -> bool:
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    return not _has_remote_ranks(config) or issubclass(Executor.get_class(config), MultiprocExecutor)


def _refuse_unguarded_features(config: VllmConfig) -> None:
    features = {
        "HiSparse": config.attention_config.hisparse_config is not None,
        "prefill context parallelism": config.parallel_config.prefill_context_parallel_size > 1,
        "diffusion models": config.model_config.is_diffusion,
        "a custom executor that does not extend MultiprocExecutor": not _can_gather_verdicts(config),
    }
    for feature, is_on in features.items():
        if is_on:
            raise ValueError(f"The cache guard does not support {feature}; to serve unguarded, pass {GUARD_OFF}.")
