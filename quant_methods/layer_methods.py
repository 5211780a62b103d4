"""Which quantization method each layer gets.

A layer's stock method is the one that the checkpoint's own config would give it. Where snug serves a quantized layer
itself, the stock method still creates and loads the layer's tensors, and is called the source.
"""

from collections.abc import Callable

import msgspec
import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as wna16,
)
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.platforms import current_platform

from quant_methods.cpu_methods import cpu_method_class
from quant_methods.experts.int4 import Int4Experts, require_whole_groups
from quant_methods.formats import SourceKind
from quant_methods.kept_layer import is_in_layer, kept_layer
from quant_methods.options import Options, read_options

# The stock method is made only when it is needed, because making it selects a kernel, and there may be none.
MakeMethod = Callable[[], QuantizeMethodBase | None]


def method_for(
    layer: torch.nn.Module, config: QuantizationConfig, source_kind: SourceKind, make_stock_method: MakeMethod
) -> QuantizeMethodBase | None:
    if isinstance(layer, RoutedExperts):
        engine_config = get_current_vllm_config()
        options = read_options(engine_config.additional_config)
        if source_kind != "int4" and _is_kept(layer, engine_config, options):
            options = msgspec.structs.replace(options, experts="keep")
        return _experts_method(layer.moe_config, options, source_kind, make_stock_method)
    if isinstance(layer, Attention | MLAAttention):
        return _attention_method(layer, config, make_stock_method)
    if isinstance(layer, LinearBase):
        return _linear_method(make_stock_method)
    return make_stock_method()


def _is_kept(layer: RoutedExperts, config: VllmConfig, options: Options) -> bool:
    """Whether this is the layer of `kept_layer`, and the engine can hold experts in two formats."""
    moe = layer.moe_config
    if options.experts != "auto" or moe.moe_parallel_config.enable_eplb:  # All layers' experts move through one buffer.
        return False
    if moe.moe_backend != "auto":  # The kernel that the user has named for INT4 may not serve the source's format.
        return False
    return is_in_layer(layer.layer_name, kept_layer(config.model_config.get_total_num_hidden_layers()))


def _experts_method(
    moe: FusedMoEConfig, options: Options, source_kind: SourceKind, make_stock_method: MakeMethod
) -> QuantizeMethodBase | None:
    source = _loader_only_method(make_stock_method)

    if isinstance(source, wna16.CompressedTensorsWNA16MoEMethod) and source.num_bits == 4:
        method = _int4_method(moe, options, source.group_size, is_int4_checkpoint=True)
        if method.is_same_as_stock():
            return make_stock_method()
        method.set_packed_source(source)
        return method

    if _should_round(options, source_kind, is_layer_quantized=source is not None):
        method = _int4_method(moe, options, options.group_size, is_int4_checkpoint=False)
        if source is not None:
            method.set_requantization_source(source)
        return method

    if source is not None and current_platform.is_cpu():
        return cpu_method_class("fp8_experts")(source)
    return make_stock_method()


def _should_round(options: Options, source_kind: SourceKind, is_layer_quantized: bool) -> bool:
    """Whether experts that are not INT4 in the checkpoint become so."""
    if options.experts != "auto":
        return options.experts == "int4"
    # Where a quantized checkpoint's author left some experts in a wider format than the rest, they had a reason.
    if source_kind == "int4":
        return False
    return source_kind == "unquantized" or is_layer_quantized


def _int4_method(moe: FusedMoEConfig, options: Options, group_size: int, is_int4_checkpoint: bool) -> Int4Experts:
    intermediate_size = moe.intermediate_size_per_partition
    require_whole_groups(group_size, moe.hidden_dim, intermediate_size, moe.tp_size, is_int4_checkpoint)
    if current_platform.device_type == "cpu":
        return cpu_method_class("int4_experts")(moe, group_size)
    from quant_methods.experts.cuda import int4_on_cuda  # The CPU has no need of Triton and vLLM's GPU kernels.

    return int4_on_cuda(moe, options, group_size)


def _attention_method(
    layer: Attention | MLAAttention, config: QuantizationConfig, make_stock_method: MakeMethod
) -> QuantizeMethodBase | None:
    """An attention layer's method only loads the checkpoint's cache scales."""
    if layer.kv_cache_dtype == "fp8_e5m2":  # This format takes no scales.
        return make_stock_method()
    if isinstance(config, CompressedTensorsConfig) and config.kv_cache_scheme:
        return make_stock_method()
    # compressed-tensors' method keeps scales in another dtype, so a compressed checkpoint would differ from its source.
    return BaseKVCacheMethod(config)


def _linear_method(make_stock_method: MakeMethod) -> QuantizeMethodBase:
    if current_platform.is_cpu():
        source = _loader_only_method(make_stock_method)
        if source is not None:
            return cpu_method_class("fp8_linear")(source)
    return make_stock_method() or UnquantizedLinearMethod()


def _loader_only_method(make_stock_method: MakeMethod) -> QuantizeMethodBase | None:
    """The stock method without a kernel, which serves only to load. It is None if the layer is not quantized."""
    with skip_checkpoint_backend_selection():
        method = make_stock_method()
    if isinstance(method, UnquantizedLinearMethod | UnquantizedFusedMoEMethod):
        return None
    return method
