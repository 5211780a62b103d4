import numba
import torch

from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.launches import launch
from quant_methods.kernels.simd.vectors import LANES, ONE, Array


@v.threaded
def _rotate(x: Array, positions: Array, cos_sin: Array, half: int, head_size: int) -> None:
    width = len(x) // len(positions)
    for token in numba.prange(len(positions)):
        for i in range(0, half, LANES):
            angle = positions[token] * 2 * half + i
            cos, sin = v.load(cos_sin, angle, ONE), v.load(cos_sin, angle + half, ONE)
            for at in range(token * width + i, (token + 1) * width, head_size):
                a, b = v.load(x, at, ONE), v.load(x, at + half, ONE)
                v.store(x, at, ONE, a * cos - b * sin)
                v.store(x, at + half, ONE, b * cos + a * sin)


def rotate(x: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor, head_size: int) -> torch.Tensor:
    """The rotated part of a head is a multiple of 16 wide."""
    out = x.clone(memory_format=torch.contiguous_format)
    launch(_rotate, out, positions, cos_sin, cos_sin.shape[1] // 2, head_size)
    return out
