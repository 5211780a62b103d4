"""The functions of vLLM's that snug wraps in every process. Each leaves alone an engine that has not asked for snug."""

import functools
from collections.abc import Callable
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import BaseModelLoader
from vllm.platforms import current_platform
from vllm.v1.attention import selector
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.metrics.loggers import StatLoggerManager

from attention_backends.selection import choose_backend
from engine_ext.extend import configure
from engine_ext.extend.method_names import under_vllms_names
from engine_ext.extend.releases import require_supported_vllm
from engine_ext.hashing import block_hashes
from quant_methods.options import given_options

Stock = Callable[..., Any]


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` takes vLLM's own function first."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    setattr(owner, name, wrapped)


def _post_init(stock: Stock, config: VllmConfig) -> None:
    if type(current_platform).__name__ == "SnugCpuPlatform":
        from engine_ext.cpu.platform import refuse_users_backend

        refuse_users_backend(config)
    if not configure.is_requested(config):
        stock(config)
        return
    require_supported_vllm()
    configure.choose_formats(config)
    with under_vllms_names(config):
        stock(config)
    configure.choose_classes(config)
    configure.join_front_end(config)


def _executor_class(stock: Stock, vllm_config: VllmConfig) -> type:
    """`distributed_executor_backend` could name a class, but much of vLLM compares it with "mp" and "ray"."""
    return configure.choose_executor(vllm_config, stock(vllm_config))


def _add_metrics(stock: Stock, manager: StatLoggerManager, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
    """A stat logger plugin would turn statistics on in every server, and is not loaded offline."""
    stock(manager, vllm_config, *args, **kwargs)
    if configure.is_guarded(vllm_config):
        from engine_ext.guard.metrics import GuardMetrics

        manager.stat_loggers.insert(0, GuardMetrics(vllm_config, manager.engine_indexes))


def _load_model(
    stock: Stock, loader: BaseModelLoader, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
) -> Any:
    if given_options(vllm_config.additional_config) is None:
        return stock(loader, vllm_config, model_config, prefix)
    from engine_ext.loading.completeness import load_whole

    return load_whole(stock, loader, vllm_config, model_config, prefix)


def _reload_model(stock: Stock, loader: BaseModelLoader, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
    if given_options(vllm_config.additional_config) is None:
        return stock(loader, vllm_config, *args, **kwargs)
    from engine_ext.loading.completeness import reload_whole

    return reload_whole(stock, loader, vllm_config, *args, **kwargs)


def install() -> None:
    _wrap(VllmConfig, "__post_init__", _post_init)
    _wrap(Executor, "get_class", _executor_class)
    Executor.get_class = staticmethod(Executor.get_class)
    _wrap(StatLoggerManager, "__init__", _add_metrics)
    # Overriding a member of vLLM's registry of backends would change every engine in the process.
    _wrap(selector, "_cached_get_attn_backend", choose_backend)
    _wrap(BaseModelLoader, "load_model", _load_model)
    _wrap(BaseModelLoader, "reload_model", _reload_model)
    _wrap(EngineCore, "_initialize_kv_caches", block_hashes.start)
    _wrap(EngineCore, "preprocess_add_request", block_hashes.hash_request)
    _wrap(EngineCore, "add_lora", block_hashes.add_lora)
    _wrap(EngineCore, "remove_lora", block_hashes.remove_lora)
