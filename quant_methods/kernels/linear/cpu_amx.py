"""Products of many rows, on AMX. Both sides are BF16, as on a GPU's tensor cores.

`simd.amx` multiplies a left operand of `SIDE` plain rows by a right operand in which neighbours are paired. A strip is
all the right operands of one product, one after another along the depth.

- BF16 weights are the left operand, read in place, and the rows of x are laid out as strips.
- An INT4 panel already has a strip's order, so it is unpacked into one, and the rows of x are the left operand.

An operand may be only partly filled with rows of x. No sum mixes rows, and the sums of the spare ones are dropped.
"""

import numba
import torch

from quant_methods.kernels.int4 import CODE_BIAS, CODES_PER_WORD
from quant_methods.kernels.simd import amx, threads
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.amx import SIDE
from quant_methods.kernels.simd.launches import launch, scratch
from quant_methods.kernels.simd.vectors import ONE, WIDE, Array

# The mean number of rows for each matrix from which AMX is faster than the vector kernels. INT4 needs more, because
# with fewer rows, unpacking it to BF16 costs more than AMX saves.
_MIN_BF16_ROWS = 6
_MIN_INT4_ROWS = 12

_TASK_COLUMNS = 4 * SIDE
_SQUARE = SIDE * SIDE
_HALVES = (0, SIDE // 2)  # The two wide registers that hold `SIDE` values.
_CACHE_LINES = tuple(range(0, _SQUARE, SIDE))  # Those of as many BF16 weights as one operand holds.
_PREFETCH_DISTANCE = 2048  # In packed words.


def serves_bf16(dtype: torch.dtype, num_rows: int, weight: torch.Tensor) -> bool:
    """Whether `bf16_linear` can multiply so many rows of this dtype by these weights, and is the fastest to."""
    width, depth = weight.shape[-2:]
    fits = dtype == weight.dtype == torch.bfloat16 and width % SIDE == 0 and depth % SIDE == 0
    return amx.USABLE and fits and num_rows * width * depth >= _MIN_BF16_ROWS * weight.numel()


def serves_int4(num_rows: int, scales: torch.Tensor) -> bool:
    """The same for `int4_linear`."""
    return amx.USABLE and scales.dtype == torch.bfloat16 and num_rows >= _MIN_INT4_ROWS * len(scales)


@v.inlined
def _write_square(sums: Array, num_rows: int, out: Array, out_at: int, width: int) -> None:
    """Copy the first rows of a square of sums into `out`."""
    for row in range(num_rows):
        v.store(out, out_at + row * width, ONE, v.wide_load(sums, row * SIDE, _HALVES))


@v.inlined
def _strip_start(matrix: int, first_row: int, row_words: int) -> int:
    """Where the strip of the `SIDE` rows from `first_row` on begins. Adding `matrix` keeps two from sharing a strip."""
    return (matrix + first_row // SIDE) * row_words * SIDE


@v.threaded
def _lay_out(x: Array, x_rows: Array, row_starts: Array, row_words: int, strips: Array) -> None:
    """Transpose each `SIDE` rows of a matrix into a strip: strip[word, place] = x[x_rows[first_row + place], word].

    x is [any, row_words], where a word is two BF16 values, and `strips` is [any, row_words, SIDE].
    """
    for chunk in numba.prange(row_words // WIDE):
        for matrix in range(len(row_starts) - 1):
            for row in range(row_starts[matrix], row_starts[matrix + 1]):
                place = (row - row_starts[matrix]) % SIDE
                strips_at = _strip_start(matrix, row - place, row_words) + place
                for word in range(chunk * WIDE, (chunk + 1) * WIDE):
                    strips[strips_at + word * SIDE] = x[x_rows[row] * row_words + word]


@v.threaded
def _bf16_products(
    strips: Array,
    tile_config: Array,
    row_starts: Array,
    weight: Array,
    width: int,
    depth: int,
    out: Array,
    workspace: Array,
) -> None:
    """out[i] = weight[m] @ x[x_rows[i]], from the strips of `_lay_out`. weight is [matrices, width, depth].

    `workspace` is float32 [threads, 2, SIDE, SIDE]: a square of sums as AMX gives it, and the same transposed.
    """
    tasks_per_matrix = v.ceil_div(width, _TASK_COLUMNS)
    matrices = threads.matrices_in_use(row_starts)
    num_threads = len(workspace) // (2 * _SQUARE)
    counters = threads.new_counters(num_threads)
    for thread in numba.prange(num_threads):
        sums = workspace[2 * thread * _SQUARE :]
        transposed = workspace[(2 * thread + 1) * _SQUARE :]
        amx.acquire(tile_config)
        for task in threads.claimed(counters, thread, len(matrices) * tasks_per_matrix):
            matrix = matrices[task // tasks_per_matrix]
            first_column = task % tasks_per_matrix * _TASK_COLUMNS
            end_column = min(first_column + _TASK_COLUMNS, width)
            for row in range(row_starts[matrix], row_starts[matrix + 1], SIDE):
                # Memory is quick when it is read in order, but an operand crosses 32 rows of weights. So the first
                # pass asks for the weights of each `SIDE` columns in order, while it multiplies those before them.
                is_first_read = row == row_starts[matrix]
                if is_first_read:
                    for k in range(0, depth, SIDE):
                        v.prefetch(weight, (matrix * width + first_column) * depth + SIDE * k, _CACHE_LINES)
                strip_at = _strip_start(matrix, row, depth // 2)
                num_rows = min(SIDE, row_starts[matrix + 1] - row)
                for column in range(first_column, end_column, SIDE):
                    weight_at = (matrix * width + column) * depth
                    for k in range(0, depth, SIDE):
                        if is_first_read and column + SIDE < end_column:
                            v.prefetch(weight, weight_at + SIDE * (depth + k), _CACHE_LINES)
                        amx.add_product(weight, weight_at + k, strips, strip_at + k * SIDE // 2, 2 * depth)
                    amx.take_sums(sums)
                    for i in range(num_rows):
                        for j in range(SIDE):
                            transposed[i * SIDE + j] = sums[j * SIDE + i]
                    _write_square(transposed, num_rows, out, row * width + column, width)
        amx.release()


def bf16_linear(x: torch.Tensor, x_rows: Array, row_starts: Array, weight: torch.Tensor, out: torch.Tensor) -> None:
    """The package's grouped product, into float32 or BF16."""
    width, depth = weight.shape[-2:]
    row_words = depth // 2
    num_strips = len(row_starts) + len(x_rows) // SIDE
    strips = scratch("strips", num_strips, row_words, SIDE, dtype=torch.int32)
    launch(_lay_out, x.contiguous().view(torch.int32), x_rows, row_starts, row_words, strips)
    workspace = scratch("amx_workspace", torch.get_num_threads(), 2, _SQUARE)
    launch(_bf16_products, strips, amx.TILE_CONFIG, row_starts, weight, width, depth, out, workspace)


@v.threaded
def _gather(x: Array, x_rows: Array, row_starts: Array, depth: int, out: Array) -> None:
    """out[i, :depth] = x[x_rows[i]]. x is [any, depth], and `out` is BF16 [rows, depth + SIDE].

    The padding, of one cache line, keeps an operand's rows from all falling in one set of L1.
    """
    for row in numba.prange(row_starts[-1]):
        for k in range(0, depth, SIDE):
            v.store(out, row * (depth + SIDE) + k, ONE, v.wide_load(x, x_rows[row] * depth + k, _HALVES))


@v.inlined
def _unpack(packed: Array, scales: Array, panel: int, num_groups: int, group_words: int, strip: Array) -> None:
    """Write one panel's weights as a strip: stored code * scale - 8 * scale, rounded to BF16."""
    for group in range(num_groups):
        scale = v.wide_load(scales, (panel * num_groups + group) * SIDE, _HALVES)
        offset = scale * -float(CODE_BIAS)
        for word in range(group * group_words, (group + 1) * group_words):
            packed_at = (panel * num_groups * group_words + word) * SIDE
            v.prefetch(packed, packed_at + _PREFETCH_DISTANCE, _HALVES)
            codes = v.wide_load(packed, packed_at, _HALVES)
            for byte in range(4):  # Each holds two neighbours, and so makes one line of the strip.
                low = v.to_float((codes >> (8 * byte)) & 0xF)
                high = v.to_float((codes >> (8 * byte + 4)) & 0xF)
                amx.store_line(strip, (4 * word + byte) * SIDE, low * scale + offset, high * scale + offset)


@v.threaded
def _int4_products(
    x: Array,
    tile_config: Array,
    row_starts: Array,
    packed: Array,
    scales: Array,
    num_panels: int,
    num_groups: int,
    group_words: int,
    out: Array,
    workspace: Array,
) -> None:
    """out[i] = weight[m] @ x[i], where x is from `_gather`, and the weights are the parts of `cpu_int4.CpuPanels`.

    A panel has `SIDE` columns. For each thread, `workspace` has a square of float32 sums and then a strip.
    """
    matrices = threads.matrices_in_use(row_starts)
    width = num_panels * SIDE
    depth = num_groups * group_words * CODES_PER_WORD
    x_stride = depth + SIDE
    thread_words = _SQUARE + depth * SIDE // 2
    tasks_per_matrix = v.ceil_div(width, _TASK_COLUMNS)
    num_threads = len(workspace) // thread_words
    counters = threads.new_counters(num_threads)
    for thread in numba.prange(num_threads):
        sums = workspace[thread * thread_words :]
        strip = workspace[thread * thread_words + _SQUARE :]
        amx.acquire(tile_config)
        for task in threads.claimed(counters, thread, len(matrices) * tasks_per_matrix):
            matrix = matrices[task // tasks_per_matrix]
            first_column = task % tasks_per_matrix * _TASK_COLUMNS
            for column in range(first_column, min(first_column + _TASK_COLUMNS, width), SIDE):
                _unpack(packed, scales, matrix * num_panels + column // SIDE, num_groups, group_words, strip)
                for row in range(row_starts[matrix], row_starts[matrix + 1], SIDE):
                    for k in range(0, depth, SIDE):
                        amx.add_product(x, row * x_stride + k, strip, k * SIDE // 2, 2 * x_stride)
                    amx.take_sums(sums)
                    num_rows = min(SIDE, row_starts[matrix + 1] - row)
                    _write_square(sums, num_rows, out, row * width + column, width)
        amx.release()


def int4_linear(
    x: torch.Tensor, x_rows: Array, row_starts: Array, packed: torch.Tensor, scales: torch.Tensor, out: torch.Tensor
) -> None:
    """The package's grouped product, from the parts of `cpu_int4.CpuPanels`."""
    depth = x.shape[-1]
    _, num_panels, num_groups, _ = scales.shape
    group_words = packed.shape[2] // num_groups
    # The last operand reads `SIDE` rows, however few of them are filled.
    gathered = scratch("gathered", len(x_rows) + SIDE, depth + SIDE, dtype=torch.bfloat16)
    launch(_gather, x.contiguous(), x_rows, row_starts, depth, gathered)
    workspace = scratch("amx_workspace", torch.get_num_threads(), _SQUARE + depth * SIDE // 2)
    launch(
        _int4_products,
        gathered,
        amx.TILE_CONFIG,
        row_starts,
        packed,
        scales,
        num_panels,
        num_groups,
        group_words,
        out,
        workspace,
    )
