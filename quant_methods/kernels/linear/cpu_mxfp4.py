"""Products with MXFP4 weights. As with FP8, a task widens its own few columns' weights."""

from typing import NamedTuple

import numba
import numpy as np
import torch

from quant_methods.kernels.linear.cpu import TASK_COLUMNS, multiply_task
from quant_methods.kernels.simd import threads
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.launches import launch
from quant_methods.kernels.simd.vectors import Array

GROUP_SIZE = 32
_GROUP_BYTES = GROUP_SIZE // 2
_SCALES = np.ldexp(1.0, np.arange(255) - 127).astype(np.float32)  # By a scale's byte.
_SCALES = np.append(_SCALES, np.float32(np.nan))


class Mxfp4(NamedTuple):
    codes: torch.Tensor  # uint8 [matrices, width, depth / 2]: two e2m1 numbers, the first in the low bits.
    scales: torch.Tensor  # uint8 [matrices, width, depth / 32]: a power of two, as float32's exponent.


@v.inlined
def _e2m1(code: int) -> np.float32:
    """The sizes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, which lie on three lines. Unlike a table, this vectorizes."""
    index = np.int32(code & 7)
    size = np.float32(max(index, 2 * index - 4, 4 * index - 16)) * np.float32(0.5)
    return -size if code & 8 else size


@v.threaded
def _products(
    x: Array,
    x_rows: Array,
    row_starts: Array,
    codes: Array,
    scales: Array,
    width: int,
    depth: int,
    out: Array,
    num_threads: int,
) -> None:
    """out[i] = (codes * scales)[m] @ x[x_rows[i]]. x is float32 [any, depth]."""
    tasks_per_matrix = v.ceil_div(width, TASK_COLUMNS)
    groups_per_column = depth // GROUP_SIZE
    matrices = threads.matrices_in_use(row_starts)
    counters = threads.new_counters(num_threads)
    for thread in numba.prange(num_threads):
        widened = np.empty(TASK_COLUMNS * depth, np.float32)
        for task in threads.claimed(counters, thread, len(matrices) * tasks_per_matrix):
            matrix = matrices[task // tasks_per_matrix]
            first_column = task % tasks_per_matrix * TASK_COLUMNS
            first_row = row_starts[matrix]
            end_row = row_starts[matrix + 1]
            first_group = (matrix * width + first_column) * groups_per_column
            for group in range(min(TASK_COLUMNS, width - first_column) * groups_per_column):
                scale = _SCALES[scales[first_group + group]]
                source = codes[(first_group + group) * _GROUP_BYTES :]
                target = widened[group * GROUP_SIZE :]
                for i in range(_GROUP_BYTES):
                    target[2 * i] = _e2m1(source[i]) * scale
                    target[2 * i + 1] = _e2m1(source[i] >> 4) * scale
            multiply_task(x, x_rows, first_row, end_row, widened, 0, first_column, width, depth, out)


def grouped_linear(x: torch.Tensor, x_rows: Array, row_starts: Array, weight: Mxfp4, out: torch.Tensor) -> None:
    """The package's grouped product."""
    _, width, num_bytes = weight.codes.shape
    launch(
        _products,
        x.float().contiguous(),
        x_rows,
        row_starts,
        *weight,
        width,
        2 * num_bytes,
        out,
        torch.get_num_threads(),
    )
