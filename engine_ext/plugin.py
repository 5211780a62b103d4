"""The two entry points that setup.py gives to vLLM. Every vLLM process calls them, so they import little."""

import contextlib
import functools

from engine_ext.extend.releases import require_supported_vllm


@functools.cache
def register() -> None:
    """Adds `--quantization snug`, `--quantization snug_guard` and `--kv-cache-dtype snug_int4`."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from engine_ext.cache_format.int4 import register_int4_cache
    from engine_ext.configuration import wrappers
    from engine_ext.configuration.guard_alone import GuardAloneConfig
    from quant_methods.config import SnugConfig
    from quant_methods.cpu_methods import register_cpu_method
    from quant_methods.options import GUARD_ALONE, NAME

    register_quantization_config(NAME)(SnugConfig)
    register_quantization_config(GUARD_ALONE)(GuardAloneConfig)
    register_int4_cache()

    # These serve any platform whose device is the CPU, so it is not snug's own platform that registers them.
    register_cpu_method("int4_experts", "engine_ext.cpu.layers.experts.CpuInt4Experts")
    register_cpu_method("fp8_experts", "engine_ext.cpu.layers.fp8.CpuFp8Experts")
    register_cpu_method("fp8_linear", "engine_ext.cpu.layers.fp8.CpuFp8Linear")

    wrappers.install()


def cpu_platform() -> str | None:
    """The path of snug's CPU platform, or None if this machine has a device or was meant to have a GPU."""
    from engine_ext.cpu.lost_gpu import has_lost_its_gpu

    if _other_platform_finds_a_device() or has_lost_its_gpu():
        return None
    require_supported_vllm()
    return "engine_ext.cpu.platform.SnugCpuPlatform"


def _other_platform_finds_a_device() -> bool:
    from vllm.platforms import builtin_platform_plugins
    from vllm.plugins import PLATFORM_PLUGINS_GROUP, load_plugins_by_group

    detectors = builtin_platform_plugins | load_plugins_by_group(PLATFORM_PLUGINS_GROUP)
    for detect in detectors.values():
        if detect is cpu_platform:
            continue
        with contextlib.suppress(Exception):  # As in vLLM, a detector that fails has found nothing.
            if detect():
                return True
    return False
