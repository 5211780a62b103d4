"""Rounds 16-bit blocks to FP8 in one pass on the CPU. The rarer conversions run as the reference."""

import numba
import torch

from attention_backends.kernels.conversion import reference
from attention_backends.kernels.conversion.rows import FP8, RowParts
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.vectors import LANES, ONE, Array


@v.threaded
def _round(
    source: Array,
    target: Array,
    source_block_ids: Array,
    target_block_ids: Array,
    block_elements: int,
    row_size: int,
    first_size: int,
    first_scale: float,
    second_scale: float,
) -> None:
    """target[target_block_ids[i]] = fp8(source[source_block_ids[i]] / scale), with each part of a row by its own scale.

    source, target: the flat memory of contiguous [blocks, heads, slots, row_size], 16-bit and FP8.
    source_block_ids, target_block_ids: int64 [n].
    Both parts of a row must be whole vectors of `LANES` values.
    """
    for i in numba.prange(len(source_block_ids)):
        source_start = source_block_ids[i] * block_elements
        target_start = target_block_ids[i] * block_elements
        for row_start in range(0, block_elements, row_size):
            for offset in range(row_start, row_start + first_size, LANES):
                values = v.load(source, source_start + offset, ONE)
                v.store(target, target_start + offset, ONE, values / first_scale)
            for offset in range(row_start + first_size, row_start + row_size, LANES):
                values = v.load(source, source_start + offset, ONE)
                v.store(target, target_start + offset, ONE, values / second_scale)


def convert(
    source: torch.Tensor,
    target: torch.Tensor,
    source_block_ids: torch.Tensor,
    target_block_ids: torch.Tensor,
    parts: RowParts,
) -> None:
    """As the reference's `convert`."""
    if target.dtype != FP8 or source.element_size() == 1 or not source.is_contiguous():
        reference.convert(source, target, source_block_ids, target_block_ids, parts)
        return
    _, num_heads, num_slots, row_size = source.shape
    _round(
        v.flat(source),
        v.flat(target),
        source_block_ids.numpy(),
        target_block_ids.numpy(),
        num_heads * num_slots * row_size,
        row_size,
        parts.first_size,
        parts.first_scale,
        parts.second_scale,
    )
