"""vLLM's description of an expert's activation, as snug's kernels take it."""

import math

from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from quant_methods.kernels.experts.form import Activation, Biases

_DEFAULT_LIMIT = 7.0  # vLLM's, for gpt-oss and for Step.

# These take nothing from the model's configuration.
_FIXED = {
    MoEActivation.GELU: Activation("gelu"),
    MoEActivation.GELU_TANH: Activation("gelu_tanh"),
    MoEActivation.SILU_NO_MUL: Activation("silu", is_gated=False),
    MoEActivation.GELU_NO_MUL: Activation("gelu", is_gated=False),
    MoEActivation.GELU_TANH_NO_MUL: Activation("gelu_tanh", is_gated=False),
    MoEActivation.RELU2_NO_MUL: Activation("relu2", is_gated=False),
    MoEActivation.SWIGLUOAI: Activation(is_interleaved=True, limit=_DEFAULT_LIMIT, slope=1.702, up_offset=1.0),
}
SUPPORTED = {*_FIXED, MoEActivation.SILU, MoEActivation.SWIGLUOAI_UNINTERLEAVE, MoEActivation.SWIGLUSTEP}


def activation_of(moe: FusedMoEConfig) -> Activation:
    """For one of `SUPPORTED`. It follows vLLM's `apply_moe_activation`."""
    if moe.activation in _FIXED:
        return _FIXED[moe.activation]
    if moe.activation == MoEActivation.SWIGLUSTEP:
        return Activation(limit=moe.swiglu_limit or _DEFAULT_LIMIT, limits_the_result=True)
    clamped = Activation(limit=moe.swiglu_limit or math.inf)
    if moe.activation == MoEActivation.SILU:
        return clamped
    return clamped._replace(slope=moe.swiglu_alpha or 1.0, up_offset=moe.swiglu_beta or 0.0)


def biases_of(layer: RoutedExperts) -> Biases | None:
    return Biases(layer.w13_bias, layer.w2_bias) if layer.moe_config.has_bias else None


def is_plain_swiglu(moe: FusedMoEConfig) -> bool:
    return moe.activation == MoEActivation.SILU and moe.swiglu_limit is None and not moe.has_bias
