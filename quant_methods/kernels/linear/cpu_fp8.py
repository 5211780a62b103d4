"""Products with FP8 weights. A task widens its own few columns' weights, and the activations are not rounded."""

from typing import NamedTuple

import numba
import numpy as np
import torch

from quant_methods.kernels.linear.cpu import TASK_COLUMNS, linear_by, multiply_task
from quant_methods.kernels.simd import threads
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.launches import launch
from quant_methods.kernels.simd.vectors import LANES, ONE, Array


class Fp8(NamedTuple):
    """A weight is its code times the scale of its scale block, which is a rectangle of the matrix."""

    codes: torch.Tensor  # e4m3 [matrices, width, depth]
    scales: torch.Tensor  # float32 [matrices, scale blocks along the width, scale blocks along the depth]
    scale_block: tuple[int, int]  # Its width and depth, which `LANES` divides. The last in each direction may be short.


@v.threaded
def _products(
    x: Array,
    x_rows: Array,
    row_starts: Array,
    codes: Array,
    scales: Array,
    width: int,
    depth: int,
    scale_width: int,
    scale_depth: int,
    out: Array,
    num_threads: int,
) -> None:
    """out[i] = (codes * scales)[m] @ x[x_rows[i]]. x is float32 [any, depth], and the weights are as in `Fp8`."""
    tasks_per_matrix = v.ceil_div(width, TASK_COLUMNS)
    scales_along_width = v.ceil_div(width, scale_width)
    scales_along_depth = v.ceil_div(depth, scale_depth)
    matrices = threads.matrices_in_use(row_starts)
    counters = threads.new_counters(num_threads)
    for thread in numba.prange(num_threads):
        widened = np.empty(TASK_COLUMNS * depth, np.float32)
        for task in threads.claimed(counters, thread, len(matrices) * tasks_per_matrix):
            matrix = matrices[task // tasks_per_matrix]
            first_column = task % tasks_per_matrix * TASK_COLUMNS
            first_row = row_starts[matrix]
            end_row = row_starts[matrix + 1]
            for column in range(first_column, min(first_column + TASK_COLUMNS, width)):
                codes_at = (matrix * width + column) * depth
                widened_at = (column - first_column) * depth
                scales_at = (matrix * scales_along_width + column // scale_width) * scales_along_depth
                for i in range(scales_along_depth):
                    scale = scales[scales_at + i]
                    for k in range(i * scale_depth, min((i + 1) * scale_depth, depth), LANES):
                        v.store(widened, widened_at + k, ONE, v.load(codes, codes_at + k, ONE) * scale)
            multiply_task(x, x_rows, first_row, end_row, widened, 0, first_column, width, depth, out)


def grouped_linear(x: torch.Tensor, x_rows: Array, row_starts: Array, weight: Fp8, out: torch.Tensor) -> None:
    """The package's grouped product."""
    _, width, depth = weight.codes.shape
    scale_width, scale_depth = weight.scale_block
    launch(
        _products,
        x.float().contiguous(),
        x_rows,
        row_starts,
        weight.codes,
        weight.scales,
        width,
        depth,
        scale_width,
        scale_depth,
        out,
        torch.get_num_threads(),
    )


def linear(x: torch.Tensor, weight: Fp8, bias: torch.Tensor | None = None) -> torch.Tensor:
    """A linear layer, whose `weight` holds one matrix."""
    _, width, _ = weight.codes.shape
    out = x.new_empty(*x.shape[:-1], width, dtype=torch.float32)
    return linear_by(grouped_linear, x, weight, out, bias)
