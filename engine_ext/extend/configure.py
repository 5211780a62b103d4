"""What the flag and the options do to vLLM's configuration.

vLLM copies and rebuilds a configuration as it goes, so each step here is safe to repeat.
"""

from collections.abc import Mapping
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from engine_ext.extend import subclasses
from engine_ext.extend.cache_format import choose_cache_format
from engine_ext.extend.subclasses import is_extended, subclass_path
from engine_ext.handoff.configure import join_pool
from engine_ext.hashing.identity import note_settings
from engine_ext.hashing.stores import refuse_calibration_by_tokens
from engine_ext.loading.calibration import choose_calibration
from quant_methods.formats import source_of
from quant_methods.kernels.tuning.tiles import all_wins
from quant_methods.options import GUARD_ALONE, GUARD_OFF, NAME, Options, given_options, read_options

# In `additional_config`: the value of --quantization, which the model's own configuration does not keep.
_ASKED_FOR = f"{NAME}_quantization"


def is_requested(config: VllmConfig) -> bool:
    model = config.model_config
    if model is None or getattr(model, "is_submodel_config", False):
        return False
    if config.speculative_config is not None and _is_drafter(config):
        return False
    return model.quantization in (NAME, GUARD_ALONE) or given_options(config.additional_config) is not None


def has_flag(config: VllmConfig) -> bool:
    """Whether a finished configuration asked for more than the guard."""
    return config.additional_config[_ASKED_FOR] == NAME


def is_guarded(config: VllmConfig) -> bool:
    return is_requested(config) and read_options(config.additional_config).guard != "off"


def can_stop_requests(config: VllmConfig) -> bool:
    """A pool refuses a handoff from a pool that differs, even with the guard off."""
    return is_guarded(config) or read_options(config.additional_config).role != "both"


def _is_drafter(config: VllmConfig) -> bool:
    """A drafter's configuration is made from its target's, which is finished."""
    speculation = config.speculative_config
    return config.model_config is speculation.draft_model_config is not speculation.target_model_config


def choose_formats(config: VllmConfig) -> None:
    """Runs before vLLM's own checks, which then treat the FP8 cache as if the user had asked for it."""
    options, given = read_options(config.additional_config), given_options(config.additional_config) or {}
    model = config.model_config
    if current_platform.device_type not in ("cuda", "cpu") or current_platform.is_rocm():
        raise ValueError(
            f"snug runs on NVIDIA GPUs and on the CPU, not on {current_platform.device_name}; "
            'remove --quantization snug and "snug" from --additional-config.'
        )
    if is_extended(config.parallel_config.worker_cls):  # A copy of a finished configuration.
        return

    asked_for = config.additional_config.get(_ASKED_FOR, model.quantization)
    if asked_for not in (NAME, GUARD_ALONE):
        raise ValueError(
            f'The "snug" key of --additional-config needs --quantization {NAME}, or --quantization {GUARD_ALONE} for '
            "the guard alone. With the key by itself, a vLLM that lacks the plugin would serve unguarded."
        )
    _settle_method(model, options)
    _refuse_idle_options(model, options, given, asked_for == NAME)
    # The keys keep snug on where the model has gone back to its own method.
    config.additional_config = {**config.additional_config, NAME: dict(given), _ASKED_FOR: asked_for}
    if asked_for == GUARD_ALONE:
        _choose_for_the_guard_alone(config, options)
    else:
        _choose_for_the_flag(config, options)
    if (speculation := config.speculative_config) is not None and speculation.draft_model_config is not None:
        _settle_method(speculation.draft_model_config, options)  # An MTP drafter has inherited the flag.
        if speculation.quantization in (NAME, GUARD_ALONE):
            speculation.quantization = speculation.draft_model_config.quantization


def _choose_for_the_guard_alone(config: VllmConfig, options: Options) -> None:
    if options.role != "both":
        raise ValueError('The snug option "role" cannot apply: only the guard is on; use --quantization snug.')
    if options.attention_kernels == "auto" and not current_platform.is_cpu():
        config.additional_config[NAME]["attention_kernels"] = "stock"
    choose_calibration(config, has_flag=False)


def _choose_for_the_flag(config: VllmConfig, options: Options) -> None:
    if wins := all_wins():  # They change what torch.compile traces, and this dictionary is in its cache's key.
        config.additional_config[f"{NAME}_wins"] = wins
    if options.role != "both":
        join_pool(config, options)
    if config.kv_transfer_config is not None or config.cache_config.kv_offloading_size is not None:
        note_settings(config)
    choose_cache_format(config, options)
    choose_calibration(config, has_flag=True)
    refuse_calibration_by_tokens(config)


def _take_own_method(model: ModelConfig) -> None:
    model.quantization = None
    model._verify_quantization()


def _settle_method(model: ModelConfig, options: Options) -> None:
    """A quantized checkpoint goes back to its own method unless snug has work in it: vLLM branches on that name."""
    checkpoint = model.model_arch_config.quantization_config
    if model.quantization == GUARD_ALONE:
        _take_own_method(model)
    if model.quantization != NAME or checkpoint is None:
        return
    _take_own_method(model)
    kind = source_of(checkpoint).kind
    has_experts = model.is_moe and (kind == "int4" or options.experts != "keep")
    has_work = has_experts or current_platform.is_cpu() or options.role != "both"  # Pools must load the same scales.
    if has_work and kind != "other" and model.quantization == checkpoint["quant_method"]:
        model.quantization = NAME


def _obstacle_to_int4(model: ModelConfig, options: Options, has_flag: bool) -> str | None:
    if options.experts == "keep" and source_of(model.model_arch_config.quantization_config).kind != "int4":
        return '"experts" is "keep", as in a prefill pool by default; remove the option, or set "experts" to "int4"'
    if not model.is_moe:
        return "the model has no routed experts; remove the option"
    if not has_flag:
        return "only the guard is on; use --quantization snug"
    if model.quantization != NAME:
        return (
            f"snug does not convert this {model.quantization} checkpoint; remove the option, or serve one in BF16, "
            "FP16, or FP8 with dynamic activation scales"
        )
    return None


def _refuse_idle_options(model: ModelConfig, options: Options, given: Mapping[str, Any], has_flag: bool) -> None:
    obstacle = _obstacle_to_int4(model, options, has_flag)
    needs_int4 = {
        '"experts": "int4"': options.experts == "int4",
        '"group_size"': "group_size" in given,
        '"expert_kernels": "snug"': options.expert_kernels == "snug",
    }
    for option, present in needs_int4.items():
        if present and obstacle:
            raise ValueError(f"The snug option {option} cannot apply: {obstacle}.")
    own = source_of(model.model_arch_config.quantization_config).group_size
    if own and given.get("group_size", own) != own:
        raise ValueError(f'The checkpoint is INT4 already, in groups of {own}; remove the snug option "group_size".')
    for option in ("expert_kernels", "attention_kernels"):
        if given.get(option) == "stock" and current_platform.is_cpu():
            raise ValueError(f'vLLM\'s own kernels need a GPU; remove the snug option "{option}": "stock".')


def choose_classes(config: VllmConfig) -> None:
    """Runs after vLLM has chosen its worker and scheduler, and extends whichever they are."""
    parallel, scheduler = config.parallel_config, config.scheduler_config
    options = read_options(config.additional_config)
    if options.guard != "off":
        _refuse_unguarded(config)
    parallel.worker_cls = subclass_path(_worker_mixin(options), parallel.worker_cls)
    if mixin := _scheduler_mixin(options):
        stock = scheduler.scheduler_cls or scheduler.get_scheduler_cls()
        scheduler.scheduler_cls = subclass_path(mixin, stock)


def _worker_mixin(options: Options) -> str:
    if options.role == "prefill":
        return subclasses.PREFILL_WORKER if options.guard == "off" else subclasses.GUARDED_PREFILL_WORKER
    return subclasses.REPORTING_WORKER if options.guard == "off" else subclasses.GUARDED_WORKER


def _scheduler_mixin(options: Options) -> str | None:
    if options.role == "both":
        return None if options.guard == "off" else subclasses.GUARDED_SCHEDULER
    return subclasses.POOL_SCHEDULER if options.guard == "off" else subclasses.GUARDED_POOL_SCHEDULER


def join_front_end(config: VllmConfig) -> None:
    if is_requested(config) and can_stop_requests(config):
        from engine_ext.guard.front_end.install import install

        install(config)


def choose_executor(config: VllmConfig, stock: type) -> type:
    """A guarded engine hears from every rank, where vLLM listens to one."""
    join_front_end(config)  # A configuration that came from another process has not passed through __post_init__.
    if is_guarded(config) and _has_remote_ranks(config):
        return resolve_obj_by_qualname(subclass_path(subclasses.GATHERING_EXECUTOR, stock))
    return stock


def _has_remote_ranks(config: VllmConfig) -> bool:
    parallel = config.parallel_config
    return parallel.world_size > 1 and parallel.distributed_executor_backend != "external_launcher"


def _refuse_unguarded(config: VllmConfig) -> None:
    from vllm.v1.executor.abstract import Executor
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    parallel = config.parallel_config
    gathers = not _has_remote_ranks(config) or issubclass(Executor.get_class(config), MultiprocExecutor)
    uncovered = {
        "HiSparse": config.attention_config.hisparse_config is not None,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "diffusion models": config.model_config.is_diffusion,
        "a custom executor that does not extend MultiprocExecutor": not gathers,
    }
    for feature, present in uncovered.items():
        if present:
            raise ValueError(f"The cache guard does not support {feature}; to serve unguarded, pass {GUARD_OFF}.")
