"""A calibration's change of basis on the CPU.

One call changes both the queries and the keys, since in decode a call costs more than its arithmetic.
"""

import numba
import numpy as np
import torch

from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.launches import launch
from quant_methods.kernels.simd.vectors import LANES, ONE, Array, Offsets

_EIGHT_REGISTERS = tuple(range(0, 8 * LANES, LANES))


@v.inlined
def _multiply_columns(vector: Array, matrices: Array, first: int, out: Array, target: int, registers: Offsets) -> None:
    """For as many columns as `registers` holds. `first` is where the first of them begins."""
    size = len(vector)
    total = v.zeros(ONE, registers)
    for i in range(size):
        total += v.load(matrices, first + i * size, registers) * v.splat(vector, i, ONE)
    v.store(out, target, ONE, total)


@v.inlined
def _multiply(vector: Array, matrices: Array, matrix_at: int, out: Array, target: int) -> None:
    """out[target:] = vector @ the square matrix that begins at `matrix_at`."""
    size = len(vector)
    whole_eights = size - size % (8 * LANES)
    for column in range(0, whole_eights, 8 * LANES):
        _multiply_columns(vector, matrices, matrix_at + column, out, target + column, _EIGHT_REGISTERS)
    for column in range(whole_eights, size, LANES):
        _multiply_columns(vector, matrices, matrix_at + column, out, target + column, ONE)


@v.threaded
def _transform(query: Array, key: Array, mean: Array, matrices: Array, kv_heads: int) -> None:
    """In place, query = query @ query matrix and key = (key - mean) @ key matrix.

    query     [tokens, key heads, group, head size]
    key       [tokens, key heads, head size]
    mean      [key heads, head size]
    matrices  [2, key heads, head size, head size]
    """
    size = len(mean) // kv_heads
    group = len(query) // len(key)
    for head in numba.prange(kv_heads):
        query_matrix_at = head * size * size
        key_matrix_at = (kv_heads + head) * size * size
        vector = np.empty(size, np.float32)
        for key_at in range(head * size, len(key), kv_heads * size):
            for query_at in range(key_at * group, (key_at + size) * group, size):
                for i in range(0, size, LANES):
                    v.store(vector, i, ONE, v.load(query, query_at + i, ONE))
                _multiply(vector, matrices, query_matrix_at, query, query_at)
            for i in range(0, size, LANES):
                v.store(vector, i, ONE, v.load(key, key_at + i, ONE) - v.load(mean, head * size + i, ONE))
            _multiply(vector, matrices, key_matrix_at, key, key_at)


def transform(
    query: torch.Tensor, key: torch.Tensor, mean: torch.Tensor, matrices: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """As the reference."""
    query = query.clone(memory_format=torch.contiguous_format)
    key = key.clone(memory_format=torch.contiguous_format)
    launch(_transform, query, key, mean, matrices, len(mean))
    return query, key
