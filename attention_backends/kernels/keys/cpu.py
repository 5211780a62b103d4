"""One call changes both queries and keys, since in decode the call costs more than the arithmetic."""

import numba
import numpy as np
import torch

from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.launches import launch
from quant_methods.kernels.simd.vectors import LANES, ONE, Array, Offsets

_EIGHT = tuple(range(0, 8 * LANES, LANES))


@v.inlined
def _columns(row: Array, matrices: Array, at: int, out: Array, to: int, registers: Offsets) -> None:
    total = v.zeros(ONE, registers)
    for i in range(len(row)):
        total += v.load(matrices, at + i * len(row), registers) * v.splat(row, i, ONE)
    v.store(out, to, ONE, total)


@v.inlined
def _multiply(row: Array, matrices: Array, at: int, out: Array, to: int) -> None:
    wide = len(row) - len(row) % (8 * LANES)
    for j in range(0, wide, 8 * LANES):
        _columns(row, matrices, at + j, out, to + j, _EIGHT)
    for j in range(wide, len(row), LANES):
        _columns(row, matrices, at + j, out, to + j, ONE)


@v.threaded
def _transform(query: Array, key: Array, mean: Array, matrices: Array, heads: int) -> None:
    size, group = len(mean) // heads, len(query) // len(key)
    for head in numba.prange(heads):
        row = np.empty(size, np.float32)
        for at in range(head * size, len(key), heads * size):
            for member in range(at * group, (at + size) * group, size):
                for i in range(0, size, LANES):
                    v.store(row, i, ONE, v.load(query, member + i, ONE))
                _multiply(row, matrices, head * size * size, query, member)
            for i in range(0, size, LANES):
                v.store(row, i, ONE, v.load(key, at + i, ONE) - v.load(mean, head * size + i, ONE))
            _multiply(row, matrices, (heads + head) * size * size, key, at)


def transform(
    query: torch.Tensor, key: torch.Tensor, mean: torch.Tensor, matrices: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    query, key = (part.clone(memory_format=torch.contiguous_format) for part in (query, key))
    launch(_transform, query, key, mean, matrices, len(mean))
    return query, key
