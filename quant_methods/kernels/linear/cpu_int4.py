"""Products with packed INT4 weights.

Activations are rounded to 16-bit integers, with an `x_scale` for each group. That is finer than BF16, and integer
multiply-adds do twice the work of float ones. A lane is an output column, so no sum crosses lanes. For one group,

    sum(x * weight) = x_scale * scale * (sum(integer * stored code) - 8 * sum(integer))

because a code is stored with 8 added. The rounded activations are a record of 32-bit words for each group:

    group_size / 2 words    the integers, in pairs: of every eight, word j holds the j-th and the (j + 4)-th
    1 word                  the correction, -8 * sum(integer)
    1 word                  the x_scale, as float32
"""

from typing import NamedTuple

import numba
import numpy as np
import torch

from quant_methods.kernels.int4 import CODE_BIAS, CODES_PER_WORD, Int4
from quant_methods.kernels.linear import cpu_amx
from quant_methods.kernels.simd import threads
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.launches import launch, scratch
from quant_methods.kernels.simd.vectors import LANES, ONE, WIDE, Array, Offsets

_PANEL = 2 * WIDE  # The columns of a panel, which fill two registers.
_PANEL_REGISTERS = (0, WIDE)
_TASK_PANELS = 128 // _PANEL
# A tile has 1 to 4 rows, or 6. With AVX2 the tile of 4 spills a few registers, and spilling fewer gains nothing.
_TILE_ROWS = 6 if WIDE > LANES else 4
_PREFETCH_DISTANCE = 2048  # In words.
_CACHE_LINES = tuple(range(0, _PANEL, 16))  # Those that hold one word of each of a panel's columns.

_PAIRS_PER_WORD = CODES_PER_WORD // 2
_LARGEST_INTEGER = 32767

# The words of a record that follow its pairs.
_CORRECTION = 0
_X_SCALE = 1
_TRAILER_WORDS = 2


class CpuPanels(NamedTuple):
    """`Int4`, with the weights of a panel's columns side by side. The words and scales themselves are unchanged."""

    packed: torch.Tensor  # [experts, panels, depth / 8, columns of a panel]
    scales: torch.Tensor  # [experts, panels, groups, columns of a panel]


def to_panels(weights: Int4) -> CpuPanels:
    def side_by_side(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.unflatten(1, (-1, _PANEL)).transpose(2, 3).contiguous()

    return CpuPanels(side_by_side(weights.packed), side_by_side(weights.scales))


@v.inlined
def _round_group(x: Array, group: int, group_size: int, records: Array, float_records: Array) -> None:
    num_pairs = group_size // 2
    x_at = group * group_size
    record_at = group * (num_pairs + _TRAILER_WORDS)

    magnitudes = v.zeros(ONE, ONE)
    nans = v.zeros(ONE, ONE)  # Zero, unless a value is not finite. The x_scale then carries NaN into the result.
    for k in range(x_at, x_at + group_size, LANES):
        values = v.load(x, k, ONE)
        magnitudes = v.maximum(magnitudes, v.maximum(values, 0.0 - values))
        nans += values * 0.0
    x_scale = max(v.largest(magnitudes), np.float32(1e-30)) / np.float32(_LARGEST_INTEGER)

    total = v.to_integer(v.zeros(ONE, ONE))
    for k in range(0, group_size, LANES):
        integers = v.to_integer(v.load(x, x_at + k, ONE) * (np.float32(1) / x_scale))
        v.store_pairs(records, record_at + k // 2, ONE, integers)
        total += integers
    records[record_at + num_pairs + _CORRECTION] = -CODE_BIAS * v.sums(total)[0]
    float_records[record_at + num_pairs + _X_SCALE] = x_scale + v.sums(nans)[0]


@v.threaded
def _round_groups(x: Array, group_size: int, records: Array, float_records: Array) -> None:
    """A record for each group of x, with x_scale = max(|x|) / 32767 and integer = round(x / x_scale).

    x is [groups, group_size], and `records` is [groups, group_size / 2 + 2]. `float_records` is the same memory.
    """
    if len(x) < threads.MANY_ELEMENTS:
        for group in range(len(x) // group_size):
            _round_group(x, np.int64(group), group_size, records, float_records)
    else:
        for group in numba.prange(len(x) // group_size):
            _round_group(x, np.int64(group), group_size, records, float_records)


@v.inlined
def _tile(
    records: Array,
    sources: Offsets,
    packed: Array,
    scales: Array,
    panel: int,
    groups: tuple[int, int],
    out: Array,
    column: int,
    targets: Offsets,
) -> None:
    """One panel, which begins at `column`, for the rows at `sources` in `records` and at `targets` in `out`."""
    num_groups, group_words = groups
    total = v.wide_zeros(sources, _PANEL_REGISTERS)
    record_at = 0
    packed_at = panel * num_groups * group_words * _PANEL
    for group in range(num_groups):
        corrections = v.wide_splat(records, record_at + _PAIRS_PER_WORD * group_words + _CORRECTION, sources)
        dots = v.spread(corrections, _PANEL_REGISTERS)
        for _ in range(group_words):
            v.prefetch(packed, packed_at + _PREFETCH_DISTANCE, _CACHE_LINES)
            for pair in range(_PAIRS_PER_WORD):
                # This leaves codes `pair` and `pair + 4` in each word's two halves, as a record pairs its integers.
                codes = (v.wide_load(packed, packed_at, _PANEL_REGISTERS) >> (4 * pair)) & 0x000F000F
                dots = v.add_pairs(dots, v.wide_splat(records, record_at + pair, sources), codes)
            record_at += _PAIRS_PER_WORD
            packed_at += _PANEL
        x_scales = v.spread(v.from_bits(v.wide_splat(records, record_at + _X_SCALE, sources)), _PANEL_REGISTERS)
        scales_at = (panel * num_groups + group) * _PANEL
        v.prefetch(scales, scales_at + _PREFETCH_DISTANCE // group_words, ONE)
        total += v.to_float(dots) * x_scales * v.wide_load(scales, scales_at, _PANEL_REGISTERS)
        record_at += _TRAILER_WORDS
    v.store(out, column, targets, total)


@v.threaded
def _products(
    records: Array,
    x_rows: Array,
    row_starts: Array,
    packed: Array,
    scales: Array,
    num_panels: int,
    num_groups: int,
    group_words: int,
    out: Array,
    num_threads: int,
) -> None:
    """out[i] = weight[m] @ x[x_rows[i]], from the records of x, [any, num_groups], and from the parts of `CpuPanels`.

    A matrix has `num_panels` panels, and a group of its weights takes `group_words` packed words.
    """
    tasks_per_matrix = v.ceil_div(num_panels, _TASK_PANELS)
    width = num_panels * _PANEL
    row_words = num_groups * (_PAIRS_PER_WORD * group_words + _TRAILER_WORDS)  # The records of one row of x.
    matrices = threads.matrices_in_use(row_starts)
    counters = threads.new_counters(num_threads)
    for thread in numba.prange(num_threads):
        for task in threads.claimed(counters, thread, len(matrices) * tasks_per_matrix):
            matrix = matrices[task // tasks_per_matrix]
            first_panel = task % tasks_per_matrix * _TASK_PANELS
            groups = (num_groups, group_words)
            last_row = row_starts[matrix + 1] - 1
            for row in range(row_starts[matrix], last_row + 1, _TILE_ROWS):
                # Past the last row, the tile repeats it.
                rows = (
                    row,
                    min(row + 1, last_row),
                    min(row + 2, last_row),
                    min(row + 3, last_row),
                    min(row + 4, last_row),
                    min(row + 5, last_row),
                )
                sources = (
                    x_rows[rows[0]] * row_words,
                    x_rows[rows[1]] * row_words,
                    x_rows[rows[2]] * row_words,
                    x_rows[rows[3]] * row_words,
                    x_rows[rows[4]] * row_words,
                    x_rows[rows[5]] * row_words,
                )
                targets = (
                    rows[0] * width,
                    rows[1] * width,
                    rows[2] * width,
                    rows[3] * width,
                    rows[4] * width,
                    rows[5] * width,
                )
                for i in range(first_panel, min(first_panel + _TASK_PANELS, num_panels)):
                    panel = matrix * num_panels + i
                    column = i * _PANEL
                    if rows[0] == last_row:
                        _tile(records, sources[:1], packed, scales, panel, groups, out, column, targets[:1])
                    elif rows[1] == last_row:
                        _tile(records, sources[:2], packed, scales, panel, groups, out, column, targets[:2])
                    elif rows[2] == last_row:
                        _tile(records, sources[:3], packed, scales, panel, groups, out, column, targets[:3])
                    elif rows[3] == last_row or _TILE_ROWS == 4:
                        _tile(records, sources[:4], packed, scales, panel, groups, out, column, targets[:4])
                    else:
                        _tile(records, sources, packed, scales, panel, groups, out, column, targets)


def grouped_linear(x: torch.Tensor, x_rows: Array, row_starts: Array, weight: CpuPanels, out: torch.Tensor) -> None:
    """The package's grouped product."""
    packed, scales = weight
    if cpu_amx.serves_int4(len(x_rows), scales):
        assert _PANEL == cpu_amx.SIDE
        cpu_amx.int4_linear(x, x_rows, row_starts, packed, scales, out)
        return
    _, num_panels, num_groups, _ = scales.shape
    group_words = packed.shape[2] // num_groups
    group_size = group_words * CODES_PER_WORD
    record_words = group_size // 2 + _TRAILER_WORDS
    records = scratch("records", x.numel() // group_size * record_words, dtype=torch.int32)
    launch(_round_groups, x.contiguous(), group_size, records, records.view(torch.float32))
    num_threads = torch.get_num_threads()
    launch(
        _products, records, x_rows, row_starts, packed, scales, num_panels, num_groups, group_words, out, num_threads
    )
