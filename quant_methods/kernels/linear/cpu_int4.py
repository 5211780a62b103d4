"""Products with packed INT4 weights.

Activations are rounded to integers, with an `x_scale` for each span of 32. Bytes multiply at four times the rate of
floats, and 16-bit integers at twice. A lane is an output column, so no sum crosses lanes. For one span,

    sum(x * weight) = scale * (x_scale * sum(integer * stored code) + offset), offset = -8 * x_scale * sum(integer)

because a code is stored with 8 added. A packed word is read in parts, each a shift and a mask. Of two parts, the first
has codes 0, 2, 4 and 6, as bytes. Of four, it has codes 0 and 4, in 16 bits. The rounded activations are a record of
32-bit words for each span:

    4 * parts words    the integers, in the order of the codes
    1 word             the offset, as float32
    1 word             the x_scale, as float32
"""

from typing import Any, NamedTuple

import numba
import numpy as np
import torch

from quant_methods.kernels.int4 import CODE_BIAS, CODES_PER_WORD, Int4
from quant_methods.kernels.linear import cpu_amx
from quant_methods.kernels.simd import amx, threads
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

_SPAN = 32  # It divides every group. With more, `add_quads` could overflow.
_SPAN_WORDS = _SPAN // CODES_PER_WORD
# The shift of each part. They are tuples so that numba compiles a kernel for each.
_AS_BYTES = (0, 4)
_AS_SHORTS = (0, 4, 8, 12)

# The words of a record that follow its integers.
_OFFSET = 0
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
def _round_span(x: Array, span: int, parts: Offsets, records: Array, float_records: Array) -> None:
    x_at = span * _SPAN
    integer_words = _SPAN_WORDS * len(parts)
    record_at = span * (integer_words + _TRAILER_WORDS)

    magnitudes = v.zeros(ONE, ONE)
    nans = v.zeros(ONE, ONE)  # Zero, unless a value is not finite. The x_scale then carries NaN into the result.
    for k in range(x_at, x_at + _SPAN, LANES):
        values = v.load(x, k, ONE)
        magnitudes = v.maximum(magnitudes, v.maximum(values, 0.0 - values))
        nans += values * 0.0
    largest_integer = np.float32(127 if len(parts) == len(_AS_BYTES) else 32767)
    x_scale = max(v.largest(magnitudes), np.float32(1e-30)) / largest_integer

    total = v.to_integer(v.zeros(ONE, ONE))
    for word in range(_SPAN_WORDS):
        integers = v.to_integer(v.load(x, x_at + word * CODES_PER_WORD, ONE) * (np.float32(1) / x_scale))
        v.store_dealt(records, record_at + word * len(parts), ONE, integers, parts)
        total += integers
    float_records[record_at + integer_words + _OFFSET] = -CODE_BIAS * v.sums(total)[0] * x_scale
    float_records[record_at + integer_words + _X_SCALE] = x_scale + v.sums(nans)[0]


@v.threaded
def _round_spans(x: Array, parts: Offsets, records: Array, float_records: Array) -> None:
    """A record for each span of x, with x_scale = max(|x|) / the largest integer, and integer = round(x / x_scale).

    x is [spans, 32], and `records` is [spans, 4 * parts + 2]. `float_records` is the same memory.
    """
    if len(x) < threads.MANY_ELEMENTS:
        for span in range(len(x) // _SPAN):
            _round_span(x, np.int64(span), parts, records, float_records)
    else:
        for span in numba.prange(len(x) // _SPAN):
            _round_span(x, np.int64(span), parts, records, float_records)


@v.inlined
def _integer_dots(
    records: Array, record_at: int, sources: Offsets, packed: Array, packed_at: int, parts: Offsets
) -> Any:
    """sum(integer * stored code) over one span, for each row and each of a panel's registers."""
    is_in_bytes = len(parts) == len(_AS_BYTES)
    dots = v.to_integer(v.wide_zeros(sources, _PANEL_REGISTERS))
    for word in range(_SPAN_WORDS):
        words_at = packed_at + word * _PANEL
        v.prefetch(packed, words_at + _PREFETCH_DISTANCE, _CACHE_LINES)
        for part in range(len(parts)):
            integers = v.wide_splat(records, record_at + word * len(parts) + part, sources)
            shifted = v.wide_load(packed, words_at, _PANEL_REGISTERS) >> (4 * part)
            if is_in_bytes:
                dots = v.add_quads(dots, integers, shifted & 0x0F0F0F0F)
            else:
                dots = v.add_pairs(dots, integers, shifted & 0x000F000F)
    return v.sum_of_quads(dots) if is_in_bytes else dots


@v.inlined
def _tile(
    records: Array,
    sources: Offsets,
    packed: Array,
    scales: Array,
    panel: int,
    shape: tuple[int, int, Offsets],
    out: Array,
    column: int,
    targets: Offsets,
) -> None:
    """One panel, which begins at `column`, for the rows at `sources` in `records` and at `targets` in `out`."""
    num_groups, group_spans, parts = shape
    total = v.wide_zeros(sources, _PANEL_REGISTERS)
    record_at = 0
    packed_at = panel * num_groups * group_spans * _SPAN_WORDS * _PANEL
    scales_at = panel * num_groups * _PANEL
    for _ in range(num_groups):
        v.prefetch(scales, scales_at + _PREFETCH_DISTANCE // _SPAN_WORDS, ONE)
        for _ in range(group_spans):
            dots = v.to_float(_integer_dots(records, record_at, sources, packed, packed_at, parts))
            record_at += _SPAN_WORDS * len(parts)
            x_scales = v.spread(v.from_bits(v.wide_splat(records, record_at + _X_SCALE, sources)), _PANEL_REGISTERS)
            offsets = v.spread(v.from_bits(v.wide_splat(records, record_at + _OFFSET, sources)), _PANEL_REGISTERS)
            total += (dots * x_scales + offsets) * v.wide_load(scales, scales_at, _PANEL_REGISTERS)
            record_at += _TRAILER_WORDS
            packed_at += _SPAN_WORDS * _PANEL
        scales_at += _PANEL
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
    group_spans: int,
    parts: Offsets,
    out: Array,
    num_threads: int,
) -> None:
    """out[i] = weight[m] @ x[x_rows[i]], from the records of x and from the parts of `CpuPanels`.

    A matrix has `num_panels` panels, and a row of it `num_groups` groups of `group_spans` spans.
    """
    tasks_per_matrix = v.ceil_div(num_panels, _TASK_PANELS)
    width = num_panels * _PANEL
    row_words = num_groups * group_spans * (_SPAN_WORDS * len(parts) + _TRAILER_WORDS)  # For one row of x.
    matrices = threads.matrices_in_use(row_starts)
    counters = threads.new_counters(num_threads)
    for thread in numba.prange(num_threads):
        for task in threads.claimed(counters, thread, len(matrices) * tasks_per_matrix):
            matrix = matrices[task // tasks_per_matrix]
            first_panel = task % tasks_per_matrix * _TASK_PANELS
            shape = (num_groups, group_spans, parts)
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
                        _tile(records, sources[:1], packed, scales, panel, shape, out, column, targets[:1])
                    elif rows[1] == last_row:
                        _tile(records, sources[:2], packed, scales, panel, shape, out, column, targets[:2])
                    elif rows[2] == last_row:
                        _tile(records, sources[:3], packed, scales, panel, shape, out, column, targets[:3])
                    elif rows[3] == last_row or _TILE_ROWS == 4:
                        _tile(records, sources[:4], packed, scales, panel, shape, out, column, targets[:4])
                    else:
                        _tile(records, sources, packed, scales, panel, shape, out, column, targets)


def rounds_to_bytes(model_dtype: torch.dtype) -> bool:
    """FP16 and float32 are chosen for their precision. With AMX, bytes would make a token depend more on its batch."""
    return model_dtype == torch.bfloat16 and not amx.USABLE


def grouped_linear(x: torch.Tensor, x_rows: Array, row_starts: Array, weight: CpuPanels, out: torch.Tensor) -> None:
    """The package's grouped product."""
    packed, scales = weight
    if cpu_amx.serves_int4(len(x_rows), scales):
        assert _PANEL == cpu_amx.SIDE
        cpu_amx.int4_linear(x, x_rows, row_starts, packed, scales, out)
        return
    _, num_panels, num_groups, _ = scales.shape
    group_spans = packed.shape[2] // (num_groups * _SPAN_WORDS)
    parts = _AS_BYTES if rounds_to_bytes(scales.dtype) else _AS_SHORTS
    record_words = _SPAN_WORDS * len(parts) + _TRAILER_WORDS
    records = scratch("records", x.numel() // _SPAN * record_words, dtype=torch.int32)
    launch(_round_spans, x.contiguous(), parts, records, records.view(torch.float32))
    shape = (num_panels, num_groups, group_spans, parts)
    launch(_products, records, x_rows, row_starts, packed, scales, *shape, out, torch.get_num_threads())
