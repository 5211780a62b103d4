"""An expert's activation on the CPU."""

import math
from typing import Any, get_args

import numba
import numpy as np
import torch

from quant_methods.kernels.experts.form import Activation, Function
from quant_methods.kernels.simd import threads
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.launches import launch
from quant_methods.kernels.simd.vectors import LANES, ONE, Array

_FUNCTIONS = get_args(Function)  # The kernel takes an index into this.
_SILU, _GELU, _GELU_TANH = map(_FUNCTIONS.index, ("silu", "gelu", "gelu_tanh"))
_SQRT_8_OVER_PI = math.sqrt(8 / math.pi)
_SQRT_HALF = math.sqrt(0.5)

_Form = tuple[int, bool, float, bool, float, float]  # An `Activation`, as the kernel takes it.


@v.inlined
def _at_most(x: Any, limit: float) -> Any:
    return 0.0 - v.maximum(0.0 - x, 0.0 - limit)


@v.inlined
def _gelu(x: Any) -> Any:
    """max(x, 0) - |x| / 2 * erfc(|x| / sqrt(2)), with formula 7.1.26 of Abramowitz and Stegun, good to 2e-7."""
    size = v.maximum(x, 0.0 - x)
    t = 1.0 / (1.0 + size * (0.3275911 * _SQRT_HALF))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return v.maximum(x, 0.0) - size * 0.5 * series * v.exp(size * size * -0.5)


@v.inlined
def _apply(function: int, x: Any, slope: float) -> Any:
    if function == _SILU:
        return x / (1.0 + v.exp(0.0 - x * slope))
    if function == _GELU_TANH:  # (1 + tanh(y)) / 2 is sigmoid(2 * y).
        return x / (1.0 + v.exp(0.0 - x * (1.0 + x * x * 0.044715) * _SQRT_8_OVER_PI))
    if function == _GELU:
        return _gelu(x)
    return v.maximum(x, 0.0) * x


@v.uncounted
def _activate_row(gate_up: Array, row: int, width: int, out: Array, form: _Form) -> None:
    function, is_gated, limit, limits_the_result, slope, up_offset = form
    for i in range(0, width, LANES):
        if not is_gated:
            v.store(out, row * width + i, ONE, _apply(function, v.load(gate_up, row * width + i, ONE), slope))
            continue
        gate = v.load(gate_up, 2 * row * width + i, ONE)
        up = v.load(gate_up, (2 * row + 1) * width + i, ONE)
        if limit == math.inf:
            gate = _apply(function, gate, slope)
        else:
            up = v.maximum(_at_most(up, limit), 0.0 - limit)
            if limits_the_result:
                gate = _at_most(_apply(function, gate, slope), limit)
            else:
                gate = _apply(function, _at_most(gate, limit), slope)
        v.store(out, row * width + i, ONE, gate * (up + up_offset))


@v.threaded
def _activate(gate_up: Array, row_starts: Array, width: int, out: Array, form: _Form) -> None:
    """`gate_up` is [rows, 2, width], or [rows, width] without a gate. `out` is [rows, width]."""
    if len(gate_up) < threads.MANY_ELEMENTS:
        for row in range(row_starts[-1]):
            _activate_row(gate_up, np.int64(row), width, out, form)
    else:
        for row in numba.prange(row_starts[-1]):
            _activate_row(gate_up, np.int64(row), width, out, form)


def activate(gate_up: torch.Tensor, row_starts: Array, activation: Activation, out: torch.Tensor) -> None:
    """Fills the rows of `out` up to the last of `row_starts`."""
    if activation.is_interleaved:
        gate_up = gate_up.unflatten(1, (-1, 2)).transpose(1, 2).contiguous()
    form = (
        _FUNCTIONS.index(activation.function),
        activation.is_gated,
        float(activation.limit),
        activation.limits_the_result,
        float(activation.slope),
        float(activation.up_offset),
    )
    launch(_activate, gate_up, row_starts, out.shape[1], out, form)
