"""Rotary embedding in numba."""

import numba
import numpy as np
import torch

from quant_methods.kernels.simd import threads
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.launches import launch
from quant_methods.kernels.simd.vectors import LANES, ONE, Array


@v.inlined
def _rotate_token(
    x: Array, token: int, positions: Array, cos_sin: Array, half: int, head_size: int, out: Array
) -> None:
    width = len(x) // len(positions)
    cos_at = positions[token] * 2 * half
    for head_at in range(token * width, (token + 1) * width, head_size):
        for i in range(0, half, LANES):
            cos = v.load(cos_sin, cos_at + i, ONE)
            sin = v.load(cos_sin, cos_at + half + i, ONE)
            a = v.load(x, head_at + i, ONE)
            b = v.load(x, head_at + half + i, ONE)
            v.store(out, head_at + i, ONE, a * cos - b * sin)
            v.store(out, head_at + half + i, ONE, b * cos + a * sin)
        for i in range(head_at + 2 * half, head_at + head_size):
            out[i] = x[i]


@v.threaded
def _rotate(x: Array, positions: Array, cos_sin: Array, half: int, head_size: int, out: Array) -> None:
    """(a, b) becomes (a * cos - b * sin, b * cos + a * sin), where a head begins with a and b, of `half` each.

    x and `out` are [tokens, heads, head_size], `positions` is [tokens], and `cos_sin` is [any position, 2, half].
    """
    if len(x) < threads.MANY_ELEMENTS:
        for token in range(len(positions)):
            _rotate_token(x, np.int64(token), positions, cos_sin, half, head_size, out)
    else:
        for token in numba.prange(len(positions)):
            _rotate_token(x, np.int64(token), positions, cos_sin, half, head_size, out)


def rotate(x: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor, head_size: int) -> torch.Tensor:
    """As `reference.rotate`. Twice `LANES` divides the rotated part of a head."""
    out = x.new_empty(x.shape)
    launch(_rotate, x.contiguous(), positions, cos_sin, cos_sin.shape[1] // 2, head_size, out)
    return out
