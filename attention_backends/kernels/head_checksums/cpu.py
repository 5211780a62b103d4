"""Checksums on the CPU."""

import numba
import torch

from attention_backends.guard.checksums.cpu import keyed_sum
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.vectors import Array


@v.threaded
def _sum_heads(runs: Array, blocks: Array, sums: Array) -> None:
    for item in numba.prange(len(blocks)):
        for run in range(len(runs)):
            address, stride, count, first, column = runs[run]
            sums[item, column] += keyed_sum(address + blocks[item] * stride, count, first, 0)


def sum_heads(runs: torch.Tensor, blocks: torch.Tensor, sums: torch.Tensor) -> None:
    _sum_heads(runs.numpy(), blocks.numpy(), sums.numpy())
