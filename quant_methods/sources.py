"""Which method each layer gets, given the one that its checkpoint would have had."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.platforms import current_platform

from quant_methods.config import SnugBase, SnugConfig
from quant_methods.experts.int4 import int4_method
from quant_methods.formats import source_of
from quant_methods.options import Options, read_options

Own = Callable[[], QuantizeMethodBase | None]
_MLA_PATHS = {"MLAAttention": "self_attn.mla_attn.mla_attn", "DeepseekV32Attention": "self_attn"}


def _loader(own: Own) -> Any:
    """The checkpoint's method, without its kernel: it serves only to load. None if nothing is quantized."""
    with skip_checkpoint_backend_selection():
        method = own()
    return None if isinstance(method, UnquantizedLinearMethod | UnquantizedFusedMoEMethod) else method


def _is_rounded(config: SnugBase, source: Any, options: Options) -> bool:
    """Experts that a quantized checkpoint's author left in a wider format were left so for a reason."""
    if options.experts != "auto":
        return options.experts == "int4"
    if isinstance(config, SnugCompressedTensorsConfig) and config.has_int4:
        return False
    return source is not None or isinstance(config, SnugConfig)


def _experts_method(config: SnugBase, layer: RoutedExperts, own: Own) -> QuantizeMethodBase | None:
    options, source = read_options(get_current_vllm_config().additional_config), _loader(own)
    if getattr(source, "num_bits", None) == 4:
        method = int4_method(layer.moe_config, source.group_size, is_int4=True)
        return method.loading_as_is(source) or own()
    if _is_rounded(config, source, options):
        method = int4_method(layer.moe_config, options.group_size)
        if source is not None:
            method.set_requantization_source(source)
        return method
    if source is not None and current_platform.is_cpu():
        from engine_ext.cpu.layers.fp8 import CpuFp8Experts

        return CpuFp8Experts(source)
    return own()


def method_for(config: SnugBase, layer: torch.nn.Module, own: Own) -> QuantizeMethodBase | None:
    if isinstance(layer, RoutedExperts):
        return _experts_method(config, layer, own)
    config.mla_path = _MLA_PATHS.get(type(layer).__name__, config.mla_path)
    if isinstance(layer, Attention | MLAAttention) and layer.kv_cache_dtype != "fp8_e5m2":
        # Loads the checkpoint's cache scales, which e5m2 does not take. compressed-tensors' own method keeps them in
        # another dtype, so a compressed checkpoint would differ from its source.
        return own() if getattr(config, "kv_cache_scheme", None) else BaseKVCacheMethod(config)
    if not isinstance(layer, LinearBase):
        return own()
    if current_platform.is_cpu() and (source := _loader(own)) is not None:
        from engine_ext.cpu.layers.fp8 import CpuFp8Linear

        return CpuFp8Linear(source)
    return own() or UnquantizedLinearMethod()


class SnugFp8Config(SnugBase, Fp8Config):
    pass


class SnugCompressedTensorsConfig(SnugBase, CompressedTensorsConfig):
    has_int4: bool

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SnugCompressedTensorsConfig":
        made = super().from_config(config)
        made.has_int4 = source_of(config).kind == "int4"
        return made


CONFIGS = {"fp8": SnugFp8Config, "compressed-tensors": SnugCompressedTensorsConfig}
