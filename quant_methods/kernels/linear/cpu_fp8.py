"""Products with FP8 weights. A task widens its own few rows of them, and the activations are not rounded."""

from typing import NamedTuple

import numba
import numpy as np
import torch

from quant_methods.kernels.linear.cpu import TASK_COLUMNS, as_one_group, multiply
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.launches import launch
from quant_methods.kernels.simd.vectors import LANES, ONE, Array


class Fp8(NamedTuple):
    codes: torch.Tensor  # e4m3 [matrices, rows, columns]
    scales: torch.Tensor  # float32 [matrices, blocks of rows, blocks of columns]
    block: tuple[int, int]  # The last of either may be cut short. LANES divides the columns.


@v.threaded
def _products(
    x: Array,
    rows: Array,
    starts: Array,
    codes: Array,
    scales: Array,
    sizes: tuple[int, int, int, int],
    out: Array,
    threads: int,
) -> None:
    width, depth, block_rows, block_columns = sizes
    blocks, counter = -(-width // TASK_COLUMNS), v.new_counter()
    row_blocks, column_blocks = -(-width // block_rows), -(-depth // block_columns)
    for _ in numba.prange(threads):
        wide = np.empty(TASK_COLUMNS * depth, np.float32)
        for task in v.claimed(counter, (len(starts) - 1) * blocks):
            matrix, column = task // blocks, task % blocks * TASK_COLUMNS
            span = (starts[matrix], starts[matrix + 1])
            for row in range(column, min(column + TASK_COLUMNS, width) if span[0] < span[1] else 0):
                source, target = (matrix * width + row) * depth, (row - column) * depth
                for block in range(column_blocks):
                    scale = scales[(matrix * row_blocks + row // block_rows) * column_blocks + block]
                    for k in range(block * block_columns, min((block + 1) * block_columns, depth), LANES):
                        v.store(wide, target + k, ONE, v.load(codes, source + k, ONE) * scale)
            multiply(x, rows, span, wide, 0, (column, width, depth), out)


def grouped_linear(x: torch.Tensor, rows: Array, starts: Array, weight: Fp8, out: torch.Tensor) -> None:
    """As the unquantized one."""
    codes, scales, (_, width, depth) = weight.codes, weight.scales, weight.codes.shape
    sizes = (width, depth, *weight.block)
    launch(_products, x.float().contiguous(), rows, starts, codes, scales, sizes, out, torch.get_num_threads())


def linear(x: torch.Tensor, weight: Fp8, bias: torch.Tensor | None = None) -> torch.Tensor:
    out = x.new_empty(*x.shape[:-1], weight.codes.shape[1], dtype=torch.float32)
    return as_one_group(grouped_linear, x, weight, out, bias)
