"""Products with unquantized weights, which are read in place. Sums are in float32."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch

from quant_methods.kernels.linear import cpu_amx, cpu_bf16
from quant_methods.kernels.simd import threads
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.launches import launch
from quant_methods.kernels.simd.vectors import LANES, WIDE, Array, Offsets

TASK_COLUMNS = 48  # Their weights stay in L2 while every row passes over them.
_TILE_ROWS = 4
_TILE_COLUMNS = 3
_PREFETCH_DISTANCE = 3072  # In weights.
_CACHE_LINES = tuple(range(0, _TILE_COLUMNS * WIDE, 32))  # Those of the 16-bit weights that one step of a tile reads.


@v.inlined
def _tiles(
    x: Array,
    x_offsets: Offsets,
    weight: Array,
    weight_at: int,
    num_columns: int,
    depth: int,
    out: Array,
    out_offsets: Offsets,
) -> None:
    """A task's columns, three at a time, for the few rows that start at `x_offsets` and at `out_offsets`."""
    for column in range(0, num_columns, _TILE_COLUMNS):
        # Past the last column, the tile repeats it.
        columns = (column, min(column + 1, num_columns - 1), min(column + 2, num_columns - 1))
        weight_offsets = (columns[0] * depth, columns[1] * depth, columns[2] * depth)
        total = v.wide_zeros(x_offsets, columns)
        tail = v.zeros(x_offsets, columns)
        for k in range(0, depth - depth % WIDE, WIDE):
            v.prefetch(weight, weight_at + weight_offsets[0] + _TILE_COLUMNS * k + _PREFETCH_DISTANCE, _CACHE_LINES)
            weights = v.wide_load(weight, weight_at + k, weight_offsets)
            total += v.spread(v.wide_load(x, k, x_offsets), weights) * weights
        if depth % WIDE:  # Half a wide register is left.
            inputs = v.spread(v.load(x, depth - LANES, x_offsets), columns)
            tail += inputs * v.load(weight, weight_at + depth - LANES, weight_offsets)
        sums = v.sums(v.halves_added(total) + tail)
        for i in range(len(x_offsets)):
            for j in range(_TILE_COLUMNS):
                out[out_offsets[i] + columns[j]] = sums[_TILE_COLUMNS * i + j]


@v.inlined
def multiply_task(
    x: Array,
    x_rows: Array,
    first_row: int,
    end_row: int,
    weight: Array,
    weight_at: int,
    first_column: int,
    width: int,
    depth: int,
    out: Array,
) -> None:
    """The rows from `first_row` up to `end_row`, in one task's columns, whose weights start at `weight_at`."""
    last_row = end_row - 1
    num_columns = min(TASK_COLUMNS, width - first_column)
    for row in range(first_row, end_row, _TILE_ROWS):
        # Past the last row, the tile repeats it.
        rows = (row, min(row + 1, last_row), min(row + 2, last_row), min(row + 3, last_row))
        x_offsets = (x_rows[rows[0]] * depth, x_rows[rows[1]] * depth, x_rows[rows[2]] * depth, x_rows[rows[3]] * depth)
        out_offsets = (
            rows[0] * width + first_column,
            rows[1] * width + first_column,
            rows[2] * width + first_column,
            rows[3] * width + first_column,
        )
        if rows[0] == last_row:
            _tiles(x, x_offsets[:1], weight, weight_at, num_columns, depth, out, out_offsets[:1])
        elif rows[1] == last_row:
            _tiles(x, x_offsets[:2], weight, weight_at, num_columns, depth, out, out_offsets[:2])
        else:
            _tiles(x, x_offsets, weight, weight_at, num_columns, depth, out, out_offsets)


@v.threaded
def _products(
    x: Array, x_rows: Array, row_starts: Array, weight: Array, width: int, depth: int, out: Array, num_threads: int
) -> None:
    """out[i] = weight[m] @ x[x_rows[i]]. x is float32 [any, depth], and weight is [matrices, width, depth]."""
    tasks_per_matrix = v.ceil_div(width, TASK_COLUMNS)
    matrices = threads.matrices_in_use(row_starts)
    counters = threads.new_counters(num_threads)
    for thread in numba.prange(num_threads):
        for task in threads.claimed(counters, thread, len(matrices) * tasks_per_matrix):
            matrix = matrices[task // tasks_per_matrix]
            first_column = task % tasks_per_matrix * TASK_COLUMNS
            first_row = row_starts[matrix]
            end_row = row_starts[matrix + 1]
            weight_at = (matrix * width + first_column) * depth
            multiply_task(x, x_rows, first_row, end_row, weight, weight_at, first_column, width, depth, out)


def grouped_linear(x: torch.Tensor, x_rows: Array, row_starts: Array, weight: torch.Tensor, out: torch.Tensor) -> None:
    """The package's grouped product. `LANES` divides the depth. `out` may be BF16 if `cpu_bf16.serves`."""
    if cpu_amx.serves_bf16(x.dtype, len(x_rows), weight):
        cpu_amx.bf16_linear(x, x_rows, row_starts, weight, out)
    elif cpu_bf16.serves(x.dtype, weight):
        cpu_bf16.grouped_linear(x, x_rows, row_starts, weight, out)
    else:
        width, depth = weight.shape[-2:]
        launch(
            _products, x.float().contiguous(), x_rows, row_starts, weight, width, depth, out, torch.get_num_threads()
        )


def linear_by(
    grouped: Callable[..., None], x: torch.Tensor, weight: Any, out: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """A linear layer by a format's `grouped_linear`, in which every row takes the one matrix. `out` holds the sums."""
    num_rows = x.numel() // x.shape[-1]
    grouped(x, np.arange(num_rows), np.array([0, num_rows]), weight, out)
    if bias is not None:
        out.add_(bias)
    return out.to(x.dtype)


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """As `torch.nn.functional.linear`, which serves the weights that the kernels cannot read."""
    width, depth = weight.shape
    if depth % LANES or not weight.is_contiguous():
        return torch.nn.functional.linear(x, weight, bias)
    # The BF16 kernels can round their own output, unless a bias is still to be added.
    out_dtype = x.dtype if bias is None and cpu_bf16.serves(x.dtype, weight) else torch.float32
    out = x.new_empty(*x.shape[:-1], width, dtype=out_dtype)
    return linear_by(grouped_linear, x, weight, out, bias)
