import numba
import numpy as np
import torch

from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.launches import launch
from quant_methods.kernels.simd.vectors import LANES, ONE, Array


@v.threaded
def _rms_norm(x: Array, weight: Array, epsilon: float, out: Array) -> None:
    width = len(weight)
    for row in numba.prange(len(x) // width):
        squares = v.zeros(ONE, ONE)
        for i in range(0, width, LANES):
            values = v.load(x, row * width + i, ONE)
            squares += values * values
        factor = 1 / np.sqrt(v.sums(squares)[0] / width + epsilon)
        for i in range(0, width, LANES):
            v.store(out, row * width + i, ONE, v.load(x, row * width + i, ONE) * factor * v.load(weight, i, ONE))


def rms_norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    """Over the last dimension, which is a multiple of 8."""
    out = x.new_empty(x.shape)
    launch(_rms_norm, x.contiguous(), weight, epsilon, out)
    return out
