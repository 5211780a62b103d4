"""The two entry points. Every vLLM process calls them, so they import little."""

import contextlib
import functools

from engine_ext.extend.releases import require_supported_vllm


@functools.cache
def register() -> None:
    """Add `--quantization snug` and `--quantization snug_guard`."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from engine_ext.extend import wrappers
    from engine_ext.extend.guard_alone import GuardAloneConfig
    from quant_methods.config import SnugConfig
    from quant_methods.options import GUARD_ALONE, NAME

    register_quantization_config(NAME)(SnugConfig)
    register_quantization_config(GUARD_ALONE)(GuardAloneConfig)
    wrappers.install()


def cpu_platform() -> str | None:
    """snug's CPU platform, where vLLM and its other plugins find no device, and none was meant to be."""
    from vllm.platforms import builtin_platform_plugins
    from vllm.plugins import PLATFORM_PLUGINS_GROUP, load_plugins_by_group

    from engine_ext.cpu.lost_gpu import has_lost_its_gpu

    for detect in (builtin_platform_plugins | load_plugins_by_group(PLATFORM_PLUGINS_GROUP)).values():
        with contextlib.suppress(Exception):  # As in vLLM, a detector that fails has found nothing.
            if detect is not cpu_platform and detect():
                return None
    if has_lost_its_gpu():
        return None
    require_supported_vllm()
    return "engine_ext.cpu.platform.SnugCpuPlatform"
