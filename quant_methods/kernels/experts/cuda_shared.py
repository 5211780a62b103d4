"""The steps that the Triton kernels for few tokens and for many both take."""

import math

import triton
import triton.language as tl

from quant_methods.kernels.experts.form import Activation
from quant_methods.kernels.linear.cuda_int4 import GATES_PER_PANEL

_INFINITY = tl.constexpr(math.inf)
_SQRT_8_OVER_PI = tl.constexpr(math.sqrt(8 / math.pi))
_SQRT_HALF = tl.constexpr(math.sqrt(0.5))


@triton.jit
def local_experts(
    topk_ids_ptr: tl.tensor,
    expert_map_ptr: tl.tensor,
    assignments: tl.tensor,
    mask: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
) -> tl.tensor:
    """Each assignment's expert, by its index on this rank. It is -1 if that has none, or if `mask` is false.

    `expert_map_ptr` is [NUM_EXPERTS], or None if every expert is on this rank.
    """
    ids = tl.load(topk_ids_ptr + assignments, mask=mask, other=0).to(tl.int32)
    is_expert = mask & (ids >= 0) & (ids < NUM_EXPERTS)
    if expert_map_ptr is not None:
        ids = tl.load(expert_map_ptr + ids, mask=is_expert, other=0).to(tl.int32)
    return tl.where(is_expert, ids, -1)


@triton.jit
def _function(x: tl.tensor, FUNCTION: tl.constexpr, SLOPE: tl.constexpr) -> tl.tensor:
    if FUNCTION == "silu":
        return x * tl.sigmoid(x * SLOPE)
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 * y).
        return x * tl.sigmoid(x * (1 + 0.044715 * x * x) * _SQRT_8_OVER_PI)
    elif FUNCTION == "gelu":
        return 0.5 * x * (1 + tl.erf(x * _SQRT_HALF))
    else:
        return tl.maximum(x, 0) * x


@triton.jit
def activate(gate_up: tl.tensor, activation: Activation) -> tl.tensor:
    """With a gate, from [2 * rows, inputs] to [rows, inputs]. Each panel then has eight gates and then their ups.

    The fields of `activation` are constexprs.
    """
    if activation.is_gated:
        ROWS: tl.constexpr = gate_up.shape[0] // 2
        INPUTS: tl.constexpr = gate_up.shape[1]
        by_panel = gate_up.reshape(ROWS // GATES_PER_PANEL, 2, GATES_PER_PANEL, INPUTS)
        gate, up = by_panel.permute(0, 2, 3, 1).split()
        HAS_LIMIT: tl.constexpr = activation.limit != _INFINITY
        if HAS_LIMIT:
            up = tl.maximum(tl.minimum(up, activation.limit), -activation.limit)
            if not activation.limits_the_result:
                gate = tl.minimum(gate, activation.limit)
        gate = _function(gate, activation.function, activation.slope)
        if HAS_LIMIT and activation.limits_the_result:
            gate = tl.minimum(gate, activation.limit)
        if activation.up_offset != 0:
            up += activation.up_offset
        return (gate * up).reshape(ROWS, INPUTS)
    else:
        return _function(gate_up, activation.function, activation.slope)


@triton.jit
def weighted_biases(
    biases_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    topk_ids_ptr: tl.tensor,
    expert_map_ptr: tl.tensor,
    token: tl.tensor,
    channels: tl.tensor,
    HIDDEN: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    TOPK: tl.constexpr,
) -> tl.tensor:
    """The sum over the token's experts on this rank of the router's weight times w2's bias, at these channels."""
    total = tl.zeros(channels.shape, tl.float32)
    for choice in tl.static_range(TOPK):
        assignment = token * TOPK + choice
        always = assignment >= 0  # As a mask.
        expert = local_experts(topk_ids_ptr, expert_map_ptr, assignment, always, NUM_EXPERTS)
        bias = tl.load(biases_ptr + expert * HIDDEN + channels, mask=(expert >= 0) & (channels < HIDDEN), other=0)
        total += bias.to(tl.float32) * tl.load(topk_weights_ptr + assignment, mask=expert >= 0, other=0).to(tl.float32)
    return total
