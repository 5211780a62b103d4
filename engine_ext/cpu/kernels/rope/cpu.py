"""Rotary embedding in numba."""

import numba
import torch

from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.launches import launch
from quant_methods.kernels.simd.vectors import LANES, ONE, Array


@v.threaded
def _rotate(x: Array, positions: Array, cos_sin: Array, half: int, head_size: int) -> None:
    """In place, (a, b) = (a * cos - b * sin, b * cos + a * sin), where a head begins with a and b, of `half` each.

    x is [tokens, heads, head_size], `positions` is [tokens], and `cos_sin` is [any position, 2, half].
    """
    width = len(x) // len(positions)
    for token in numba.prange(len(positions)):
        for i in range(0, half, LANES):
            cos_at = positions[token] * 2 * half + i
            cos = v.load(cos_sin, cos_at, ONE)
            sin = v.load(cos_sin, cos_at + half, ONE)
            for x_at in range(token * width + i, (token + 1) * width, head_size):  # The same lanes of each head.
                a = v.load(x, x_at, ONE)
                b = v.load(x, x_at + half, ONE)
                v.store(x, x_at, ONE, a * cos - b * sin)
                v.store(x, x_at + half, ONE, b * cos + a * sin)


def rotate(x: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor, head_size: int) -> torch.Tensor:
    """As `reference.rotate`. Twice `LANES` divides the rotated part of a head."""
    out = x.clone(memory_format=torch.contiguous_format)
    launch(_rotate, out, positions, cos_sin, cos_sin.shape[1] // 2, head_size)
    return out
