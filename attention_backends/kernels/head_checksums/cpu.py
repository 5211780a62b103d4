"""Digests on the CPU."""

import numba
import torch

from attention_backends.guard.checksums.cpu import keyed_sum
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.vectors import Array


@v.threaded
def _digest(runs: Array, pages: Array, sums: Array) -> None:
    for item in numba.prange(len(pages)):
        for run in range(len(runs)):
            address, stride, count, first, column = runs[run]
            sums[item, column] += keyed_sum(address + pages[item] * stride, count, first, 0)


def digest(runs: torch.Tensor, pages: torch.Tensor, sums: torch.Tensor) -> None:
    _digest(runs.numpy(), pages.numpy(), sums.numpy())
