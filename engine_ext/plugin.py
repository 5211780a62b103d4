"""The two entry points. Every vLLM process calls them, so they import little."""

import contextlib
import functools
from typing import Any

from engine_ext.releases import require_supported_vllm


@functools.cache
def register() -> None:
    """Add `--quantization snug`. The wrappers leave alone an engine that has not asked for snug."""
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.quantization import register_quantization_config
    from vllm.v1.attention import selector
    from vllm.v1.executor.abstract import Executor
    from vllm.v1.metrics.loggers import StatLoggerManager

    from attention_backends.selection import choose_backend
    from engine_ext import configure
    from quant_methods.config import SnugConfig
    from quant_methods.options import NAME

    register_quantization_config(NAME)(SnugConfig)
    stock = VllmConfig.__post_init__

    @functools.wraps(stock)
    def post_init(config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        if not configure.is_requested(config):
            stock(config, *args, **kwargs)
            return
        require_supported_vllm()
        configure.choose_formats(config)
        stock(config, *args, **kwargs)
        configure.choose_classes(config)
        if configure.can_stop_requests(config):
            from engine_ext.guard import front_end

            front_end.install(config)

    VllmConfig.__post_init__ = post_init

    # `distributed_executor_backend` could name a class, but much of vLLM compares it with "mp" and "ray".
    stock_executor = Executor.get_class
    Executor.get_class = staticmethod(
        lambda vllm_config: configure.choose_executor(vllm_config, stock_executor(vllm_config))
    )

    # A stat logger plugin would turn statistics on in every server, and is not loaded offline.
    stock_loggers = StatLoggerManager.__init__

    @functools.wraps(stock_loggers)
    def add_metrics(manager: StatLoggerManager, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        stock_loggers(manager, vllm_config, *args, **kwargs)
        if configure.is_guarded(vllm_config):
            from engine_ext.guard.metrics import GuardMetrics

            manager.stat_loggers.insert(0, GuardMetrics(vllm_config, manager.engine_indexes))

    StatLoggerManager.__init__ = add_metrics

    # Overriding a member of vLLM's registry would change every engine in the process.
    stock_backend = selector._cached_get_attn_backend
    selector._cached_get_attn_backend = functools.wraps(stock_backend)(functools.partial(choose_backend, stock_backend))


def cpu_platform() -> str | None:
    """snug's CPU platform, where vLLM and its other plugins find no device."""
    from vllm.platforms import builtin_platform_plugins
    from vllm.plugins import PLATFORM_PLUGINS_GROUP, load_plugins_by_group

    for detect in (builtin_platform_plugins | load_plugins_by_group(PLATFORM_PLUGINS_GROUP)).values():
        with contextlib.suppress(Exception):  # As in vLLM, a detector that fails has found nothing.
            if detect is not cpu_platform and detect():
                return None
    require_supported_vllm()
    return "engine_ext.cpu.platform.SnugCpuPlatform"
