"""Rounds blocks to FP8 in one pass on the CPU. The rarer conversions run as the reference."""

import numba
import torch

from attention_backends.kernels.conversion import reference
from attention_backends.kernels.conversion.reference import FP8, Row
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.vectors import LANES, ONE, Array


@v.threaded
def _round(
    source: Array, target: Array, blocks: Array, page_size: int, size: int, first: int, scales: tuple[float, float]
) -> None:
    for item in numba.prange(blocks.shape[1]):
        read, written = blocks[0, item] * page_size, blocks[1, item] * page_size
        for start in range(0, page_size, size):
            for at in range(start, start + first, LANES):
                v.store(target, written + at, ONE, v.load(source, read + at, ONE) / scales[0])
            for at in range(start + first, start + size, LANES):
                v.store(target, written + at, ONE, v.load(source, read + at, ONE) / scales[1])


def convert(source: torch.Tensor, target: torch.Tensor, blocks: torch.Tensor, row: Row) -> None:
    if target.dtype != FP8 or source.element_size() == 1 or not source.is_contiguous():
        reference.convert(source, target, blocks, row)
        return
    sizes = source[0].numel(), source.shape[3], row.first
    _round(v.flat(source), v.flat(target), blocks.numpy(), *sizes, (row.first_scale, row.second_scale))
