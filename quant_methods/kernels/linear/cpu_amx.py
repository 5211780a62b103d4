"""Products of many rows, on AMX. Both sides are BF16, as on a GPU's tensor cores.

BF16 weights are the left block, read in place, and the rows are laid out as the right one. An INT4 panel already has
the right block's layout. A block may be part filled: no sum mixes rows, and the spare ones are dropped.
"""

import numba
import torch

from quant_methods.kernels.int4 import CODES_PER_WORD
from quant_methods.kernels.simd import amx
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.amx import SIDE
from quant_methods.kernels.simd.launches import launch, scratch
from quant_methods.kernels.simd.vectors import ONE, WIDE, Array

_BF16_ROWS, _INT4_ROWS = 6, 12  # For each matrix. With fewer, the vector kernels are the faster.
_TASK_COLUMNS = 4 * SIDE
_SQUARE = SIDE * SIDE
_HALVES, _LINES = (0, SIDE // 2), tuple(range(0, _SQUARE, SIDE))
_PREFETCH_WORDS = 2048


def serves_bf16(dtype: torch.dtype, rows: int, weight: torch.Tensor) -> bool:
    width, depth = weight.shape[-2:]
    fits = dtype == weight.dtype == torch.bfloat16 and not (width % SIDE or depth % SIDE)
    return amx.USABLE and fits and rows * width * depth >= _BF16_ROWS * weight.numel()


def serves_int4(rows: int, scales: torch.Tensor) -> bool:
    return amx.USABLE and scales.dtype == torch.bfloat16 and rows >= _INT4_ROWS * len(scales)


@v.inlined
def _write(sums: Array, count: int, out: Array, at: int, width: int) -> None:
    for row in range(count):
        v.store(out, at + row * width, ONE, v.wide_load(sums, row * SIDE, _HALVES))


@v.inlined
def _strip(matrix: int, row: int, words: int) -> int:
    """Where the right blocks of the `SIDE` rows from `row` on begin. No two matrices share any."""
    return (matrix + row // SIDE) * words * SIDE


@v.threaded
def _lay_out(x: Array, rows: Array, starts: Array, words: int, strips: Array) -> None:
    for first in numba.prange(words // WIDE):
        for matrix in range(len(starts) - 1):
            for row in range(starts[matrix], starts[matrix + 1]):
                column = (row - starts[matrix]) % SIDE
                at = _strip(matrix, row - column, words) + column
                for line in range(first * WIDE, (first + 1) * WIDE):
                    strips[at + line * SIDE] = x[rows[row] * words + line]


@v.threaded
def _bf16_products(
    strips: Array, shapes: Array, starts: Array, weight: Array, width: int, depth: int, out: Array, spare: Array
) -> None:
    tasks, counter = -(-width // _TASK_COLUMNS), v.new_counter()
    for thread in numba.prange(len(spare) // (2 * _SQUARE)):
        sums, turned = spare[2 * thread * _SQUARE :], spare[(2 * thread + 1) * _SQUARE :]
        amx.acquire(shapes)
        for task in v.claimed(counter, (len(starts) - 1) * tasks):
            matrix, first = task // tasks, task % tasks * _TASK_COLUMNS
            end = min(first + _TASK_COLUMNS, width)
            for row in range(starts[matrix], starts[matrix + 1], SIDE):
                is_cold = row == starts[matrix]
                if is_cold:  # Memory is quick in order, and a block crosses 32 rows.
                    for k in range(0, depth, SIDE):
                        v.prefetch(weight, (matrix * width + first) * depth + SIDE * k, _LINES)
                strip, count = _strip(matrix, row, depth // 2), min(SIDE, starts[matrix + 1] - row)
                for column in range(first, end, SIDE):
                    at = (matrix * width + column) * depth
                    for k in range(0, depth, SIDE):
                        if is_cold and column + SIDE < end:
                            v.prefetch(weight, at + SIDE * (depth + k), _LINES)
                        amx.add_product(weight, at + k, strips, strip + k * SIDE // 2, 2 * depth)
                    amx.take_sums(sums)
                    for i in range(count):
                        for j in range(SIDE):
                            turned[i * SIDE + j] = sums[j * SIDE + i]
                    _write(turned, count, out, row * width + column, width)
        amx.release()


def bf16_linear(x: torch.Tensor, rows: Array, starts: Array, weight: torch.Tensor, out: torch.Tensor) -> None:
    """As `cpu.grouped_linear`, into float32 or BF16."""
    width, depth = weight.shape[-2:]
    strips = scratch("strips", len(starts) + len(rows) // SIDE, depth // 2, SIDE, dtype=torch.int32)
    launch(_lay_out, x.contiguous().view(torch.int32), rows, starts, depth // 2, strips)
    spare = scratch("sums", torch.get_num_threads(), 2, _SQUARE)
    launch(_bf16_products, strips, amx.SHAPES, starts, weight, width, depth, out, spare)


@v.threaded
def _gather(x: Array, rows: Array, starts: Array, depth: int, out: Array) -> None:
    """Rows lie a cache line more than their length apart, so that a block's do not fall in one set of L1."""
    for row in numba.prange(starts[-1]):
        for k in range(0, depth, SIDE):
            v.store(out, row * (depth + SIDE) + k, ONE, v.wide_load(x, rows[row] * depth + k, _HALVES))


@v.inlined
def _unpack(packed: Array, scales: Array, panel: int, groups: int, words: int, strip: Array) -> None:
    for group in range(groups):
        step = v.wide_load(scales, (panel * groups + group) * SIDE, _HALVES)
        lowest = step * -8.0
        for word in range(group * words, (group + 1) * words):
            at = (panel * groups * words + word) * SIDE
            v.prefetch(packed, at + _PREFETCH_WORDS, _HALVES)
            codes = v.wide_load(packed, at, _HALVES)
            for pair in range(4):
                first, second = v.to_float((codes >> 8 * pair) & 15), v.to_float((codes >> 8 * pair + 4) & 15)
                amx.store_line(strip, (4 * word + pair) * SIDE, first * step + lowest, second * step + lowest)


@v.threaded
def _int4_products(
    x: Array,
    shapes: Array,
    starts: Array,
    packed: Array,
    scales: Array,
    sizes: tuple[int, int, int],
    out: Array,
    spare: Array,
) -> None:
    (panels, groups, words), counter = sizes, v.new_counter()
    width, depth = panels * SIDE, groups * words * CODES_PER_WORD
    share, tasks = _SQUARE + depth * SIDE // 2, -(-width // _TASK_COLUMNS)
    for thread in numba.prange(len(spare) // share):
        sums, strip = spare[thread * share :], spare[thread * share + _SQUARE :]
        amx.acquire(shapes)
        for task in v.claimed(counter, (len(starts) - 1) * tasks):
            matrix, first = task // tasks, task % tasks * _TASK_COLUMNS
            if starts[matrix] == starts[matrix + 1]:
                continue
            for column in range(first, min(first + _TASK_COLUMNS, width), SIDE):
                _unpack(packed, scales, matrix * panels + column // SIDE, groups, words, strip)
                for row in range(starts[matrix], starts[matrix + 1], SIDE):
                    for k in range(0, depth, SIDE):
                        amx.add_product(x, row * (depth + SIDE) + k, strip, k * SIDE // 2, 2 * (depth + SIDE))
                    amx.take_sums(sums)
                    _write(sums, min(SIDE, starts[matrix + 1] - row), out, row * width + column, width)
        amx.release()


def int4_linear(
    x: torch.Tensor, rows: Array, starts: Array, packed: torch.Tensor, scales: torch.Tensor, out: torch.Tensor
) -> None:
    """As `cpu_int4.grouped_linear`, from the parts of its `Panels`."""
    (_, panels, groups, _), depth = scales.shape, x.shape[-1]
    gathered = scratch("gathered", len(rows) + SIDE, depth + SIDE, dtype=torch.bfloat16)
    launch(_gather, x.contiguous(), rows, starts, depth, gathered)
    spare = scratch("sums", torch.get_num_threads(), _SQUARE + depth * SIDE // 2)
    sizes = (panels, groups, packed.shape[2] // groups)
    launch(_int4_products, gathered, amx.SHAPES, starts, packed, scales, sizes, out, spare)
