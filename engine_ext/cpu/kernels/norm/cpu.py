"""RMS norm in numba."""

import numba
import numpy as np
import torch

from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.launches import launch
from quant_methods.kernels.simd.vectors import LANES, ONE, Array


@v.threaded
def _rms_norm(x: Array, weight: Array, epsilon: float, out: Array) -> None:
    """out = x / sqrt(mean(x**2) + epsilon) * weight. x and `out` are [rows, width], and weight is [width]."""
    width = len(weight)
    for row in numba.prange(len(x) // width):
        squares = v.zeros(ONE, ONE)
        for i in range(0, width, LANES):
            values = v.load(x, row * width + i, ONE)
            squares += values * values
        inverse_rms = 1 / np.sqrt(v.sums(squares)[0] / width + epsilon)
        for i in range(0, width, LANES):
            normalized = v.load(x, row * width + i, ONE) * inverse_rms
            v.store(out, row * width + i, ONE, normalized * v.load(weight, i, ONE))


def rms_norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    """Normalize over the last dimension, which `LANES` divides."""
    out = x.new_empty(x.shape)
    launch(_rms_norm, x.contiguous(), weight, epsilon, out)
    return out
