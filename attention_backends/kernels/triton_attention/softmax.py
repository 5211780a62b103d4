"""The running softmax of the attention kernel. Logits are in base two, since the GPU's exponential is."""

from typing import NamedTuple

import triton
import triton.language as tl

from attention_backends.kernels.triton_attention import products
from attention_backends.kernels.triton_attention.arguments import Config

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST_LOGIT = tl.constexpr(-1e30)  # It is finite, so that a row that sees nothing makes no NaN.
_LEAST_FP16_EXPONENT = tl.constexpr(127 - 24)  # As a float32 holds it.
_LEAST_WEIGHT_SUM = tl.constexpr(2.0**-16)  # The largest weight is 1, or 1 over the power of two of an FP16 scale.


class SoftmaxState(NamedTuple):
    """For each row, over the positions so far, with weight = 2^(logit - max_logit)."""

    weighted_values: tl.tuple  # The sum of weight * value, as a tensor for each part of the head.
    max_logit: tl.tensor
    # When transposed, positions lie in several warps, and a sum over them is slow. Each of a step's positions then
    # keeps a sum of its own until the end.
    weight_sum: tl.tensor


@triton.jit
def empty_state(config: Config) -> SoftmaxState:
    weighted_values: tl.tuple = ()
    for _ in tl.static_range(0, config.HEAD_SIZE, config.PART_SIZE):
        weighted_values += (products.zeros(config.PART_SIZE, config),)
    max_logit = tl.full(products.zeros(1, config).shape, LOWEST_LOGIT, tl.float32)
    weight_sum = products.zeros(config.POSITIONS if config.TRANSPOSED else 1, config)
    return SoftmaxState(weighted_values, max_logit, weight_sum)


@triton.jit
def start_with_sinks(state: SoftmaxState, sinks: tl.tensor, is_first_split: tl.tensor, config: Config) -> SoftmaxState:
    """`state` is empty, and `sinks` has one for each row. Only a tile's first split counts them."""
    lanes = tl.arange(0, config.POSITIONS if config.TRANSPOSED else 1).expand_dims(config.ROW_AXIS)
    max_logit = tl.where(is_first_split, sinks * LOG2_E, state.max_logit)
    weight_sum = tl.where(is_first_split & (lanes == 0), 1.0, state.weight_sum)
    return SoftmaxState(state.weighted_values, max_logit, weight_sum)


@triton.jit
def to_logits(scores: tl.tensor, factor: tl.tensor, SOFT_CAP: tl.constexpr) -> tl.tensor:
    """x = scores * factor, or SOFT_CAP * tanh(x / SOFT_CAP), in base two."""
    if SOFT_CAP > 0:
        tanh = 2 * tl.sigmoid(scores * (factor * (2 / SOFT_CAP))) - 1
        return tanh * (SOFT_CAP * LOG2_E)
    else:
        return scores * (factor * LOG2_E)


@triton.jit
def add_positions(state: SoftmaxState, logits: tl.tensor, values: tl.tuple, config: Config) -> SoftmaxState:
    """Takes in one step's positions. `values` has an arranged FP16 tensor for each part of the head."""
    max_logit = tl.maximum(state.max_logit, tl.max(logits, config.POSITION_AXIS, keep_dims=True))
    weights = tl.exp2(logits - max_logit)
    return _add_weights(state, max_logit, weights, weights, values, config)


@triton.jit
def add_scaled_positions(
    state: SoftmaxState, logits: tl.tensor, codes: tl.tuple, scales: tl.tensor, config: Config
) -> SoftmaxState:
    """As `add_positions`, where a value is its codes times its position's FP16 scale.

    A weight times a small scale would vanish in FP16. So the scale's power of two counts towards `max_logit`, and the
    largest of the products is then near 1.
    """
    exponents = tl.maximum(scales.to(tl.int32, bitcast=True) >> 23 & 0xFF, _LEAST_FP16_EXPONENT) - 127
    max_logit = tl.maximum(state.max_logit, tl.max(logits + exponents, config.POSITION_AXIS, keep_dims=True))
    weights = tl.exp2(logits - max_logit)
    return _add_weights(state, max_logit, weights, weights * scales, codes, config)


@triton.jit
def _add_weights(
    state: SoftmaxState, max_logit: tl.tensor, weights: tl.tensor, factors: tl.tensor, values: tl.tuple, config: Config
) -> SoftmaxState:
    """The weights count towards their sum, and the factors multiply the values."""
    rescale = tl.exp2(state.max_logit - max_logit)
    weight_sum = state.weight_sum * rescale
    if config.TRANSPOSED:
        weight_sum += weights
    else:
        weight_sum += tl.sum(weights, config.POSITION_AXIS, keep_dims=True)

    factors = factors.to(tl.float16)
    weighted_values: tl.tuple = ()
    for part in tl.static_range(len(values)):
        rescaled = state.weighted_values[part] * rescale
        weighted_values += (products.add_values(rescaled, factors, values[part], config),)
    return SoftmaxState(weighted_values, max_logit, weight_sum)


@triton.jit
def denominator(state: SoftmaxState, config: Config) -> tl.tensor:
    """Each row's sum of weights. The floor changes only a row that saw nothing."""
    weight_sum = state.weight_sum
    if config.TRANSPOSED:
        weight_sum = tl.sum(weight_sum, config.POSITION_AXIS, keep_dims=True)
    return tl.maximum(weight_sum, _LEAST_WEIGHT_SUM)


@triton.jit
def to_natural_log(log_sum: tl.tensor) -> tl.tensor:
    """From base two. A row that saw nothing gets minus infinity."""
    return tl.where(log_sum > LOWEST_LOGIT / 2, log_sum / LOG2_E, -float("inf"))
