"""Products of BF16 activations and weights, on processors that multiply them in pairs. Sums are in float32."""

import numba
import torch

from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.instructions import HAS_BF16_DOT
from quant_methods.kernels.simd.launches import launch
from quant_methods.kernels.simd.vectors import LANES, WIDE, Array, Offsets

_TASK_COLUMNS = 8 * LANES
_TASK_ROWS = 192  # They stay in L2, and eight columns' weights in L1.
_LINES = tuple(range(0, LANES * WIDE, WIDE))


def serves(dtype: torch.dtype, weight: torch.Tensor) -> bool:
    width, depth = weight.shape[-2:]
    return HAS_BF16_DOT and dtype == weight.dtype == torch.bfloat16 and not (width % LANES or depth % (2 * WIDE))


@v.inlined
def _tile(
    x: Array, rows: Offsets, weight: Array, first: int, words: int, is_first: bool, out: Array, to: Offsets
) -> None:
    columns = (0, words, 2 * words, 3 * words, 4 * words, 5 * words, 6 * words, 7 * words)
    total = v.wide_zeros(rows, columns)
    for k in range(0, words, WIDE):
        if is_first:  # The next tile's weights follow these.
            v.prefetch(weight, first + LANES * (words + k), _LINES)
        total = v.add_pairs(total, v.wide_load(x, k, rows), v.wide_load(weight, first + k, columns))
    v.store(out, 0, to, v.fold(total))


@v.serial
def _task(x: Array, rows: Array, span: tuple[int, int], weight: Array, first: int, sizes: Offsets, out: Array) -> None:
    (start, width, words), last = sizes, span[1] - 1
    for top in range(span[0], last + 1, _TASK_ROWS):
        for column in range(start, min(start + _TASK_COLUMNS, width), LANES):
            at = first + column * words
            for a in range(top, min(top + _TASK_ROWS, last + 1), 3):
                b, c = min(a + 1, last), min(a + 2, last)
                source = (rows[a] * words, rows[b] * words, rows[c] * words)
                to = (a * width + column, b * width + column, c * width + column)
                if a == last:
                    _tile(x, source[:1], weight, at, words, a == span[0], out, to[:1])
                elif b == last:
                    _tile(x, source[:2], weight, at, words, a == span[0], out, to[:2])
                else:
                    _tile(x, source, weight, at, words, a == span[0], out, to)


@v.threaded
def _products(
    x: Array, rows: Array, starts: Array, weight: Array, width: int, words: int, out: Array, threads: int
) -> None:
    blocks, counter = -(-width // _TASK_COLUMNS), v.new_counter()
    for _ in numba.prange(threads):
        for task in v.claimed(counter, (len(starts) - 1) * blocks):
            matrix, column = task // blocks, task % blocks * _TASK_COLUMNS
            span = (starts[matrix], starts[matrix + 1])
            _task(x, rows, span, weight, matrix * width * words, (column, width, words), out)


def grouped_linear(x: torch.Tensor, rows: Array, starts: Array, weight: torch.Tensor, out: torch.Tensor) -> None:
    """As `cpu.grouped_linear`, into float32 or BF16."""
    (width, depth), pairs = weight.shape[-2:], x.contiguous().view(torch.int32)
    launch(_products, pairs, rows, starts, weight.view(torch.int32), width, depth // 2, out, torch.get_num_threads())
