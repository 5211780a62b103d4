"""What the flag and the options do to vLLM's configuration.

vLLM copies and rebuilds a configuration as it goes, so each step here is safe to repeat.
"""

from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform

from engine_ext.subclasses import extended, extended_name, is_extended
from quant_methods.options import GUARD_OFF, NAME, given_options, read_options


def is_requested(config: VllmConfig) -> bool:
    model = config.model_config
    if model is None or getattr(model, "is_submodel_config", False):
        return False
    if config.speculative_config is not None and _is_drafter(config):
        return False
    return model.quantization == NAME or given_options(config.additional_config) is not None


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

    obstacle = _obstacle_to_int4(config)
    needs_int4 = {
        '"experts": "int4"': options.experts == "int4",
        '"group_size"': "group_size" in given,
        '"expert_kernels": "snug"': options.expert_kernels == "snug",
    }
    for option, present in needs_int4.items():
        if present and obstacle:
            raise ValueError(f"The snug option {option} cannot apply: {obstacle}.")
    for option in ("expert_kernels", "attention_kernels"):
        if given.get(option) == "stock" and current_platform.is_cpu():
            raise ValueError(f'vLLM\'s own kernels need a GPU; remove the snug option "{option}": "stock".')
    # The key keeps snug on where a quantized checkpoint takes the flag back, below.
    config.additional_config = {**config.additional_config, NAME: dict(given)}
    if model.quantization != NAME:
        if options.attention_kernels == "auto" and not current_platform.is_cpu():  # The guard alone is on.
            config.additional_config[NAME]["attention_kernels"] = "stock"
        return
    if config.cache_config.cache_dtype == "auto" and model.attn_type != "encoder_only":  # It has no cache.
        config.cache_config.cache_dtype = "fp8_e4m3"
    _restore_own_method(model)
    if (speculation := config.speculative_config) is not None and speculation.draft_model_config is not None:
        _restore_own_method(speculation.draft_model_config)  # An MTP drafter has inherited the flag.
        if speculation.quantization == NAME:
            speculation.quantization = speculation.draft_model_config.quantization


def _restore_own_method(model: ModelConfig) -> None:
    """No expert of a quantized checkpoint is converted, and stock code branches on the method's name."""
    if model.quantization == NAME and model.model_arch_config.quantization_config is not None:
        model.quantization = None
        model._verify_quantization()


def _obstacle_to_int4(config: VllmConfig) -> str | None:
    model = config.model_config
    if read_options(config.additional_config).experts == "keep":
        return '"experts" is "keep"; remove one of the two'
    if model.model_arch_config.quantization_config is not None:
        return "the checkpoint is quantized already; remove the option, or serve a BF16 or FP16 checkpoint"
    if not model.is_moe:
        return "the model has no routed experts; remove the option"
    return None if model.quantization == NAME else "only the guard is on; add --quantization snug"


def choose_classes(config: VllmConfig) -> None:
    """Runs after vLLM has chosen its worker and scheduler, and extends whichever they are."""
    parallel, scheduler = config.parallel_config, config.scheduler_config
    if read_options(config.additional_config).guard == "off":
        parallel.worker_cls = extended_name("ReportingWorker", parallel.worker_cls)
        return
    _refuse_unguarded(config)
    parallel.worker_cls = extended_name("GuardedWorker", parallel.worker_cls)
    scheduler.scheduler_cls = extended_name(
        "GuardedScheduler", scheduler.scheduler_cls or scheduler.get_scheduler_cls()
    )


def choose_executor(config: VllmConfig, stock: type) -> type:
    """A guarded engine hears from every rank, where vLLM listens to one."""
    guarded = is_requested(config) and read_options(config.additional_config).guard != "off"
    return extended("GatheringExecutor", stock) if guarded and config.parallel_config.world_size > 1 else stock


def _refuse_unguarded(config: VllmConfig) -> None:
    from vllm.v1.executor.abstract import Executor
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    parallel = config.parallel_config
    gathers = parallel.world_size == 1 or issubclass(Executor.get_class(config), MultiprocExecutor)
    uncovered = {
        "HiSparse": config.attention_config.hisparse_config is not None,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "diffusion models": config.model_config.is_diffusion,
        "several ranks without --distributed-executor-backend mp or ray": not gathers,
    }
    for feature, present in uncovered.items():
        if present:
            raise ValueError(f"The cache guard does not support {feature}; to serve unguarded, pass {GUARD_OFF}.")
