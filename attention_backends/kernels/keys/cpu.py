"""A calibration's change of basis on the CPU.

One call changes both the queries and the keys, since in decode a call costs more than its arithmetic.
"""

import numba
import numpy as np
import torch

from quant_methods.kernels.simd import runs
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.instructions import RUN
from quant_methods.kernels.simd.launches import launch
from quant_methods.kernels.simd.vectors import LANES, ONE, Array


@v.inlined
def _multiply(vector: Array, matrices: Array, matrix_at: int, out: Array, target: int) -> None:
    """out[target:] = vector @ the square matrix that begins at `matrix_at`."""
    size = len(vector)
    whole_runs = size - size % RUN
    for column in range(0, whole_runs, RUN):
        # Each addition waits for the one before it, so the even and the odd rows have a sum each.
        even = odd = v.wide_zeros(ONE, runs.REGISTERS)
        for i in range(0, size, 2):
            row_at = matrix_at + i * size + column
            even += runs.load(matrices, row_at, ONE) * v.wide_splat(vector, i, ONE)
            odd += runs.load(matrices, row_at + size, ONE) * v.wide_splat(vector, i + 1, ONE)
        v.store(out, target + column, ONE, runs.out_of_order_of(matrices, even + odd))
    for column in range(whole_runs, size, LANES):
        total = v.zeros(ONE, ONE)
        for i in range(size):
            total += v.load(matrices, matrix_at + i * size + column, ONE) * v.splat(vector, i, ONE)
        v.store(out, target + column, ONE, total)


@v.threaded
def _transform(
    query: Array, key: Array, mean: Array, matrices: Array, kv_heads: int, new_query: Array, new_key: Array
) -> None:
    """new_query = query @ query matrix, and new_key = (key - mean) @ key matrix.

    query     [tokens, key heads, group, head size]
    key       [tokens, key heads, head size]
    mean      [key heads, head size]
    matrices  [2, key heads, head size, head size]
    """
    size = len(mean) // kv_heads
    group = len(query) // len(key)
    for head in numba.prange(kv_heads):
        query_matrix_at = np.int64(head) * size * size
        key_matrix_at = query_matrix_at + kv_heads * size * size
        for i in range(0, size * size, RUN):
            runs.prefetch(matrices, i, (query_matrix_at, key_matrix_at))
        vector = np.empty(size, np.float32)
        for key_at in range(head * size, len(key), kv_heads * size):
            for query_at in range(key_at * group, (key_at + size) * group, size):
                for i in range(0, size, LANES):
                    v.store(vector, i, ONE, v.load(query, query_at + i, ONE))
                _multiply(vector, matrices, query_matrix_at, new_query, query_at)
            for i in range(0, size, LANES):
                v.store(vector, i, ONE, v.load(key, key_at + i, ONE) - v.load(mean, head * size + i, ONE))
            _multiply(vector, matrices, key_matrix_at, new_key, key_at)


def transform(
    query: torch.Tensor, key: torch.Tensor, mean: torch.Tensor, matrices: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """As the reference."""
    new_query = query.new_empty(query.shape)
    new_key = key.new_empty(key.shape)
    launch(_transform, query.contiguous(), key.contiguous(), mean, matrices, len(mean), new_query, new_key)
    return new_query, new_key
