"""Products of BF16 activations and weights, on processors that multiply them in pairs. Sums are in float32.

The kernel sees both as words, each of which holds two neighbours in a row.
"""

import numba
import torch

from quant_methods.kernels.simd import threads
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.instructions import HAS_BF16_DOT
from quant_methods.kernels.simd.launches import launch
from quant_methods.kernels.simd.vectors import LANES, WIDE, Array, Offsets

_TILE_ROWS = 3
_TILE_COLUMNS = LANES  # So that a row's sums fold into one register.
_TASK_COLUMNS = 8 * _TILE_COLUMNS
_PASS_ROWS = 192  # So many rows of x stay in L2 while a task's columns pass over them, and a tile's weights in L1.
_CACHE_LINES = tuple(range(0, _TILE_COLUMNS * WIDE, WIDE))  # Those of the words that one step of a tile reads.


def serves(dtype: torch.dtype, weight: torch.Tensor) -> bool:
    """Whether this module can multiply activations of this dtype by these weights."""
    width, depth = weight.shape[-2:]
    is_bf16 = dtype == weight.dtype == torch.bfloat16
    return HAS_BF16_DOT and is_bf16 and width % _TILE_COLUMNS == 0 and depth % (2 * WIDE) == 0


@v.inlined
def _tile(
    x: Array,
    x_offsets: Offsets,
    weight: Array,
    weight_at: int,
    row_words: int,
    is_first_read: bool,
    out: Array,
    out_offsets: Offsets,
) -> None:
    """Eight columns, whose weights start at `weight_at`, for the rows that start at `x_offsets` and `out_offsets`."""
    weight_offsets = (
        0,
        row_words,
        2 * row_words,
        3 * row_words,
        4 * row_words,
        5 * row_words,
        6 * row_words,
        7 * row_words,
    )
    total = v.wide_zeros(x_offsets, weight_offsets)
    for k in range(0, row_words, WIDE):
        if is_first_read:  # The next tile's weights follow these, and are not in the cache either.
            v.prefetch(weight, weight_at + _TILE_COLUMNS * (row_words + k), _CACHE_LINES)
        inputs = v.wide_load(x, k, x_offsets)
        weights = v.wide_load(weight, weight_at + k, weight_offsets)
        total = v.add_pairs(total, inputs, weights)
    v.store(out, 0, out_offsets, v.fold(total))


@v.serial
def _task(
    x: Array,
    x_rows: Array,
    first_row: int,
    end_row: int,
    weight: Array,
    matrix_at: int,
    first_column: int,
    width: int,
    row_words: int,
    out: Array,
) -> None:
    """The rows from `first_row` up to `end_row`, in one task's columns of the matrix that starts at `matrix_at`."""
    last_row = end_row - 1
    for pass_row in range(first_row, end_row, _PASS_ROWS):
        for column in range(first_column, min(first_column + _TASK_COLUMNS, width), _TILE_COLUMNS):
            weight_at = matrix_at + column * row_words
            for row in range(pass_row, min(pass_row + _PASS_ROWS, end_row), _TILE_ROWS):
                rows = (row, min(row + 1, last_row), min(row + 2, last_row))
                x_offsets = (x_rows[rows[0]] * row_words, x_rows[rows[1]] * row_words, x_rows[rows[2]] * row_words)
                out_offsets = (rows[0] * width + column, rows[1] * width + column, rows[2] * width + column)
                is_first_read = row == first_row
                if rows[0] == last_row:
                    _tile(x, x_offsets[:1], weight, weight_at, row_words, is_first_read, out, out_offsets[:1])
                elif rows[1] == last_row:
                    _tile(x, x_offsets[:2], weight, weight_at, row_words, is_first_read, out, out_offsets[:2])
                else:
                    _tile(x, x_offsets, weight, weight_at, row_words, is_first_read, out, out_offsets)


@v.threaded
def _products(
    x: Array, x_rows: Array, row_starts: Array, weight: Array, width: int, row_words: int, out: Array, num_threads: int
) -> None:
    """out[i] = weight[m] @ x[x_rows[i]]. x is [any, row_words], and weight is [matrices, width, row_words]."""
    tasks_per_matrix = v.ceil_div(width, _TASK_COLUMNS)
    matrices = threads.matrices_in_use(row_starts)
    counters = threads.new_counters(num_threads)
    for thread in numba.prange(num_threads):
        for task in threads.claimed(counters, thread, len(matrices) * tasks_per_matrix):
            matrix = matrices[task // tasks_per_matrix]
            first_column = task % tasks_per_matrix * _TASK_COLUMNS
            first_row = row_starts[matrix]
            end_row = row_starts[matrix + 1]
            matrix_at = matrix * width * row_words
            _task(x, x_rows, first_row, end_row, weight, matrix_at, first_column, width, row_words, out)


def grouped_linear(x: torch.Tensor, x_rows: Array, row_starts: Array, weight: torch.Tensor, out: torch.Tensor) -> None:
    """The package's grouped product, into float32 or BF16."""
    width, depth = weight.shape[-2:]
    x_words = x.contiguous().view(torch.int32)
    weight_words = weight.view(torch.int32)
    launch(_products, x_words, x_rows, row_starts, weight_words, width, depth // 2, out, torch.get_num_threads())
