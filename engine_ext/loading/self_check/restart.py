"""In the engine's core: has every rank check itself, and acts on a mismatch.

A backend decides the cache's layout, and an expert kernel that of the weights. So to take the next kernel, the engine
stops its workers and starts them again.
"""

import copy
import json
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.engine.core import EngineCore

from engine_ext.extend.replacing import Stock, replacing
from engine_ext.extend.requested import is_requested
from engine_ext.loading.self_check.outcomes import Outcome
from quant_methods.formats import INT4_CACHE
from quant_methods.options import NAME, read_options

logger = init_logger("vllm.snug")

_CHECK_OFF = """--additional-config '{"snug": {"self_check": false}}'"""


class KernelMismatch(RuntimeError):
    """It stops the start."""


class _TakeTheNext(Exception):
    def __init__(self, findings: str, avoided: list[str]) -> None:
        super().__init__(findings)
        self.avoided = avoided


def start_on_sound_kernels(stock: Stock, core: EngineCore, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
    """Wraps `EngineCore.__init__`, which shuts the workers down if they fail to set up their cache."""
    if not is_requested(vllm_config) or not _can_restart(vllm_config):
        return stock(core, vllm_config, *args, **kwargs)
    while True:
        untouched = copy.deepcopy(vllm_config)  # A start writes its choices into the configuration.
        try:
            return stock(core, vllm_config, *args, **kwargs)
        except _TakeTheNext as mismatch:
            avoided = mismatch.avoided
            logger.warning(
                "%s Starting again on the next kernel. To save the first attempt, %s.", str(mismatch), _advice(avoided)
            )
        del core.model_executor
        cleanup_dist_env_and_memory()
        untouched.additional_config[NAME]["avoid_kernels"] = avoided
        vars(vllm_config).update(vars(untouched))


def check_before_warm_up(stock: Stock, core: EngineCore, vllm_config: VllmConfig) -> Any:
    """Wraps `EngineCore._initialize_kv_caches`, which allocates the cache and then warms the model up."""
    if not is_requested(vllm_config):
        return stock(core, vllm_config)
    executor = core.model_executor
    warm_up = executor.compile_or_warm_up_model

    def check_and_warm_up() -> Any:
        _require_no_mismatch(vllm_config, executor.collective_rpc("check_kernels"))
        return warm_up()

    with replacing(executor, "compile_or_warm_up_model", check_and_warm_up):
        return stock(core, vllm_config)


def _can_restart(config: VllmConfig) -> bool:
    """The CPU has one kernel of each kind. An engine among several cannot leave their groups and join them again."""
    parallel = config.parallel_config
    is_alone = parallel.data_parallel_size == 1 and parallel.distributed_executor_backend != "external_launcher"
    return current_platform.is_cuda() and is_alone


def _require_no_mismatch(config: VllmConfig, mismatches_by_rank: list[list[Outcome]]) -> None:
    first_of_kernel: dict[str, tuple[int, Outcome]] = {}
    for rank, mismatches in enumerate(mismatches_by_rank):
        for mismatch in mismatches:
            first_of_kernel.setdefault(mismatch.kernel, (rank, mismatch))
    if not first_of_kernel:
        return

    findings = " ".join(_describe(rank, mismatch) for rank, mismatch in first_of_kernel.values())
    for _, mismatch in first_of_kernel.values():
        if fix := _fix_if_it_has_no_next(config, mismatch):
            raise KernelMismatch(f"{findings} {fix}. To serve in spite of it, pass {_CHECK_OFF}.")
    avoided = [*read_options(config.additional_config).avoid_kernels, *first_of_kernel]
    if not _can_restart(config):
        raise KernelMismatch(f"{findings} One of several engines cannot start again by itself; {_advice(avoided)}.")
    raise _TakeTheNext(findings, avoided)


def _describe(rank: int, mismatch: Outcome) -> str:
    return (
        f"The self-check failed on rank {rank}: in {mismatch.work}, {mismatch.kernel} is off from plain torch by "
        f"{mismatch.error:.0%}, where {mismatch.tolerance:.0%} is allowed."
    )


def _advice(avoided: list[str]) -> str:
    return f'give snug the option "avoid_kernels": {json.dumps(avoided)}'


def _fix_if_it_has_no_next(config: VllmConfig, mismatch: Outcome) -> str | None:
    """What the user can do, or None if the choice of this kernel was snug's to make."""
    options = read_options(config.additional_config)
    if not current_platform.is_cuda():
        return "The CPU has no other kernel; reinstall vllm-snug"
    if mismatch.part == "MLA prefill":
        return """Name another with --attention-config '{"mla_prefill_backend": ...}'"""
    if mismatch.kernel in options.avoid_kernels:
        return "The model itself names that kernel; try another release of vLLM"
    if mismatch.part == "experts":
        if options.expert_kernels != "auto" or config.kernel_config.moe_backend != "auto":
            return 'To take the next kernel, remove the snug option "expert_kernels", and --moe-backend'
        return None
    if config.cache_config.cache_dtype == INT4_CACHE:
        return f"No other kernel reads the 4-bit cache; remove --kv-cache-dtype {INT4_CACHE}"
    attention = config.attention_config
    if options.attention_kernels != "auto" or attention.backend is not None or attention.backend_per_kind:
        return 'To take the next kernel, remove the snug option "attention_kernels", and --attention-backend'
    return None
