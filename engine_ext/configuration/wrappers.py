"""The functions of vLLM's that snug wraps in every process.

Each wrapper takes vLLM's own function first, as `stock`, and leaves alone an engine that has not asked for snug. What
only an engine with snug needs is imported inside the wrapper.
"""

from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.model_loader import BaseModelLoader
from vllm.platforms import current_platform
from vllm.v1.attention import selector
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.metrics.loggers import StatLoggerManager

from attention_backends.selection import choose_backend
from engine_ext.cache_format.int4 import refuse_int4_without_the_flag
from engine_ext.configuration import info_metric
from engine_ext.configuration.class_choice import choose_classes, choose_executor
from engine_ext.configuration.configure import choose_formats
from engine_ext.configuration.method_names import under_vllms_names
from engine_ext.extend.releases import require_supported_vllm
from engine_ext.extend.replacing import Stock, wrap
from engine_ext.extend.requested import can_stop_requests, is_requested, requested_options
from engine_ext.handoff.secret import check_server_arguments
from engine_ext.hashing import block_hashes
from engine_ext.loading.self_check import restart
from quant_methods.formats import INT4_CACHE
from quant_methods.options import Options, given_options, read_options


def install() -> None:
    wrap(VllmConfig, "__post_init__", _post_init)
    wrap(AsyncEngineArgs, "from_cli_args", check_server_arguments)
    wrap(Executor, "get_class", _get_executor_class)
    wrap(StatLoggerManager, "__init__", _add_metrics)
    # Overriding a member of vLLM's registry of backends instead would change every engine in the process.
    wrap(selector, "_cached_get_attn_backend", choose_backend)
    wrap(BaseModelLoader, "load_model", _load_model)
    wrap(BaseModelLoader, "reload_model", _reload_model)
    wrap(EngineCore, "__init__", restart.start_on_sound_kernels)
    wrap(EngineCore, "_initialize_kv_caches", restart.check_before_warm_up)
    wrap(EngineCore, "_initialize_kv_caches", block_hashes.initialize_kv_caches)
    wrap(EngineCore, "preprocess_add_request", block_hashes.preprocess_add_request)
    wrap(EngineCore, "add_lora", block_hashes.add_lora)
    wrap(EngineCore, "remove_lora", block_hashes.remove_lora)


def _post_init(stock: Stock, config: VllmConfig) -> None:
    """`stock` checks and completes a configuration. snug has one step before it, and two after."""
    if type(current_platform).__name__ == "SnugCpuPlatform":  # By name, so that no other platform imports it.
        from engine_ext.cpu.platform import refuse_users_backend

        refuse_users_backend(config)
    if not is_requested(config):
        if given_options(config.additional_config) is None:  # Otherwise this is a part of an engine that has asked.
            refuse_int4_without_the_flag(config)
        stock(config)
        return

    require_supported_vllm()
    options = read_options(config.additional_config)
    choose_formats(config, options)
    with under_vllms_names(config, options):
        stock(config)
    choose_classes(config, options)
    _join_front_ends(options)


def _get_executor_class(stock: Stock, vllm_config: VllmConfig) -> type:
    """`distributed_executor_backend` could name snug's class, but much of vLLM compares it with "mp" and "ray"."""
    stock_class = stock(vllm_config)
    options = requested_options(vllm_config)
    if options is None:
        return stock_class
    _join_front_ends(options)  # A configuration that came from another process has not been through `_post_init` here.
    return choose_executor(vllm_config, options, stock_class)


def _join_front_ends(options: Options) -> None:
    info_metric.install()
    if can_stop_requests(options):
        from engine_ext.guard.front_end.install import install as wrap_front_ends

        wrap_front_ends()


def _add_metrics(stock: Stock, manager: StatLoggerManager, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
    """A stat logger plugin would do instead, but it turns statistics on in every server and is not loaded offline."""
    stock(manager, vllm_config, *args, **kwargs)
    options = requested_options(vllm_config)
    if options is not None and can_stop_requests(options):
        from engine_ext.guard.metrics import GuardMetrics

        manager.stat_loggers.insert(0, GuardMetrics(vllm_config, manager.engine_indexes))


def _checks_its_loads(config: VllmConfig) -> bool:
    """Unlike `is_requested`, this is true of a drafter's configuration too, which has its target's options."""
    return given_options(config.additional_config) is not None


def _load_model(
    stock: Stock, loader: BaseModelLoader, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
) -> Any:
    if not _checks_its_loads(vllm_config):
        return stock(loader, vllm_config, model_config, prefix)
    from engine_ext.loading.completeness import load_whole

    model = load_whole(stock, loader, vllm_config, model_config, prefix)
    if vllm_config.cache_config.cache_dtype == INT4_CACHE:
        from attention_backends.int4.recent import add_recent_layers

        add_recent_layers(vllm_config)
    return model


def _reload_model(stock: Stock, loader: BaseModelLoader, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
    if not _checks_its_loads(vllm_config):
        return stock(loader, vllm_config, *args, **kwargs)
    from engine_ext.loading.completeness import reload_whole

    return reload_whole(stock, loader, vllm_config, *args, **kwargs)
