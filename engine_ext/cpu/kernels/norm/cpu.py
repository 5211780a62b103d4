"""RMS norm in numba."""

import numba
import numpy as np
import torch

from quant_methods.kernels.simd import threads
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.launches import launch
from quant_methods.kernels.simd.vectors import LANES, ONE, Array


@v.inlined
def _normalize(x: Array, at: int, weight: Array, epsilon: float, out: Array) -> None:
    width = len(weight)
    squares = v.zeros(ONE, ONE)
    for i in range(at, at + width, LANES):
        values = v.load(x, i, ONE)
        squares += values * values
    inverse_rms = 1 / np.sqrt(v.sums(squares)[0] / width + epsilon)
    for i in range(0, width, LANES):
        v.store(out, at + i, ONE, v.load(x, at + i, ONE) * inverse_rms * v.load(weight, i, ONE))


@v.threaded
def _rms_norm(x: Array, weight: Array, epsilon: float, out: Array) -> None:
    """out = x / sqrt(mean(x**2) + epsilon) * weight. x and `out` are [rows, width], and weight is [width]."""
    width = len(weight)
    if len(x) < threads.MANY_ELEMENTS:
        for row in range(len(x) // width):
            _normalize(x, np.int64(row) * width, weight, epsilon, out)
    else:
        for row in numba.prange(len(x) // width):
            _normalize(x, np.int64(row) * width, weight, epsilon, out)


def rms_norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    """Normalize over the last dimension, which `LANES` divides."""
    out = x.new_empty(x.shape)
    launch(_rms_norm, x.contiguous(), weight, epsilon, out)
    return out
