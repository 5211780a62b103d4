"""GQA's decode over the packed codes on the CPU, in integer products.

The codes are widened to int16 in registers, for two rows at a time. Each query is rounded to int16, and so are a row's
weights for each span of slots. That is finer than the FP16 in which a GPU takes both.

A register of a slot is RUN bytes, each with one channel of the key and of the value. As int16, its nibbles are an even
channel's key and value, and then an odd channel's.
"""

from typing import Any, NamedTuple

import numpy as np

from attention_backends.kernels.gqa import cpu_few_rows as few
from attention_backends.kernels.gqa.cpu_few_rows import BOTH_ROWS, REGISTERS_FOR_SPAN, SPAN
from attention_backends.kernels.gqa.cpu_task import Sizes, Task, aligned_zeros
from attention_backends.kernels.int4.cpu_read import Packed, locate
from attention_backends.kernels.int4.layout import BLOCK_MULTIPLE, FIRST_SLOTS, LAG
from quant_methods.kernels.simd import runs
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.instructions import RUN
from quant_methods.kernels.simd.vectors import ONE, WIDE, Array

assert BLOCK_MULTIPLE % SPAN == 0  # So a span lies in one block.

_LARGEST_INTEGER = np.float32(32767)
_TINY = np.float32(1e-30)
_BYTES_IN_WORD = 4
_HALF_SPAN = SPAN // 2
_PREFETCH_SLOTS = 2 * SPAN  # How far ahead.
_REGISTERS_FOR_HALF_SPAN = tuple(range(0, _HALF_SPAN, WIDE))
_REGISTERS_FOR_SCALES = tuple(range(0, 2 * SPAN, WIDE))
_LINES_OF_SCALES = tuple(range(0, 2 * SPAN, 32))
# The channel of each lane of a run's sums: `_sum_values` has the even ones first, as `v.zip_int16` orders them.
_CHANNEL_OF_LANE = np.array(
    [2 * (lane // 4 * 8 + half + lane % 4) + parity for parity in (0, 1) for half in (0, 4) for lane in range(WIDE)]
)


class _Integers(NamedTuple):
    """What a task's rows have in int16, two to a word."""

    queries: Array  # [rows + 1, 2, head size / 4]: the even channels, and the odd ones.
    query_scales: Array  # float32 [rows]
    weights: Array  # [2, SPAN / 2]: word j has those of slots j and j + SPAN / 2.


@v.inlined
def _to_pairs(low: Any, high: Any, scale: float) -> Any:
    inverse = np.float32(1) / scale
    return (v.to_integer(low * inverse) & 0xFFFF) + (v.to_integer(high * inverse) << 16)


@v.inlined
def _scale_for(values: Any) -> Any:
    return max(v.largest(v.maximum(values, 0.0 - values)), _TINY) / _LARGEST_INTEGER


@v.inlined
def _round_queries(rows: few.Rows, num_rows: int, size: int) -> _Integers:
    words = aligned_zeros((num_rows + 1) * size // 2).view(np.int32)
    scales = np.zeros(num_rows, np.float32)
    for row in range(num_rows):
        for channel in range(0, size, RUN):
            scales[row] = max(scales[row], _scale_for(runs.load(rows.queries, row * rows.row_size + channel, ONE)))
        for channel in range(0, size, RUN):
            evens, odds = v.unzip(runs.load(rows.queries, row * rows.row_size + channel, ONE))
            at = row * size // 2 + channel // _BYTES_IN_WORD
            v.store(words, at, ONE, _to_pairs(*v.unzip(evens), scales[row]))
            v.store(words, at + size // _BYTES_IN_WORD, ONE, _to_pairs(*v.unzip(odds), scales[row]))
    return _Integers(words, scales, aligned_zeros(SPAN).view(np.int32))


@v.inlined
def _score(
    queries: Array, row: int, codes: Array, codes_at: int, later_at: int, slot_words: int, scores: Array
) -> None:
    """scores[r, j] = integer query (row + r) . the key codes of slot j. It prefetches half of a later span."""
    two_queries = (2 * row * slot_words, 2 * (row + 1) * slot_words)
    four_slots = (0, slot_words, 2 * slot_words, 3 * slot_words)
    for j in range(0, SPAN, 4):
        products = v.to_integer(v.wide_zeros(two_queries, four_slots))
        for word in range(0, slot_words, WIDE):
            v.prefetch(codes, later_at + j // 2 * slot_words + word, four_slots[:2])
            slots = v.wide_load(codes, codes_at + j * slot_words + word, four_slots)
            products = v.add_pairs(products, v.wide_load(queries, word, two_queries), v.nibble_0(slots))
            products = v.add_pairs(products, v.wide_load(queries, slot_words + word, two_queries), v.nibble_2(slots))
        v.store(scores, j, BOTH_ROWS, v.split(v.to_float(v.fold(products))))


@v.inlined
def _weigh(
    rows: few.Rows, row: int, at: int, key_scales: Any, value_scales: Any, low: int, high: int, pairs: Array
) -> tuple[Any, float]:
    """Turns the row's products, which begin at `at`, into the integer weights of the values' codes.

    Returns the factor for its earlier values, and the weights' scale.
    """
    scores = v.wide_load(rows.scores, at, REGISTERS_FOR_SPAN) * key_scales
    weights, rescale = few.to_weights(rows, row, scores, REGISTERS_FOR_SPAN, low, high)
    weights = v.nan_to_zero(weights * value_scales)  # A slot that is not seen may have anything for a scale.
    scale = _scale_for(weights)
    v.store(rows.scores, at, ONE, weights)
    first_half = v.wide_load(rows.scores, at, _REGISTERS_FOR_HALF_SPAN)
    second_half = v.wide_load(rows.scores, at + _HALF_SPAN, _REGISTERS_FOR_HALF_SPAN)
    v.store(pairs, at // 2, ONE, _to_pairs(first_half, second_half, scale))
    return rescale, scale


@v.inlined
def _sum_values(weights: Array, codes: Array, codes_at: int, later_at: int, slot_words: int) -> tuple[Any, Any]:
    """Each row's sum of weight * value code, for the run at `codes_at`. It prefetches that later span's other half."""
    first = second = v.to_integer(v.wide_zeros(ONE, runs.REGISTERS))
    for j in range(_HALF_SPAN):
        v.prefetch(codes, later_at + (_HALF_SPAN + j) * slot_words, ONE)
        slot = v.wide_load(codes, codes_at + j * slot_words, ONE)
        later_slot = v.wide_load(codes, codes_at + (_HALF_SPAN + j) * slot_words, ONE)
        both = v.zip_int16(slot, later_slot)
        values = v.joined(v.nibble_1(both), v.nibble_3(both))
        first = v.add_pairs(first, v.wide_splat(weights, j, ONE), values)
        second = v.add_pairs(second, v.wide_splat(weights, _HALF_SPAN + j, ONE), values)
    return v.to_float(first), v.to_float(second)


@v.inlined
def _add_span(
    rows: few.Rows,
    integers: _Integers,
    row: int,
    has_second: bool,
    cache: Packed,
    first_slot: int,
    end: int,
    score_scale: float,
) -> None:
    """Two rows take in SPAN slots, as far as they hold codes and lie before `end`."""
    slot_words = cache.shape.head_size // _BYTES_IN_WORD
    low = max(FIRST_SLOTS - first_slot, 0)
    high = min(end - first_slot, SPAN)
    codes_at, scales_at = locate(cache, first_slot)
    later_slot = first_slot + _PREFETCH_SLOTS
    later_at, later_scales_at = locate(cache, later_slot if later_slot < end else first_slot)
    codes_at //= _BYTES_IN_WORD
    later_at //= _BYTES_IN_WORD
    v.prefetch(cache.fp16, later_scales_at, _LINES_OF_SCALES)
    _score(integers.queries, row, cache.words, codes_at, later_at, slot_words, rows.scores)

    key_scales, value_scales = v.unzip(v.wide_load(cache.fp16, scales_at, _REGISTERS_FOR_SCALES))
    row_scales = key_scales * (score_scale * integers.query_scales[row])
    first_rescale, first_scale = _weigh(rows, row, 0, row_scales, value_scales, low, high, integers.weights)
    second_rescale, second_scale = first_rescale, first_scale
    if has_second:
        row_scales = key_scales * (score_scale * integers.query_scales[row + 1])
        second_rescale, second_scale = _weigh(
            rows, row + 1, SPAN, row_scales, value_scales, low, high, integers.weights
        )

    for word in range(0, slot_words, WIDE):
        first, second = _sum_values(integers.weights, cache.words, codes_at + word, later_at + word, slot_words)
        few.add_to_totals(rows, row, word * _BYTES_IN_WORD, first_rescale, first * first_scale)
        if has_second:
            few.add_to_totals(rows, row + 1, word * _BYTES_IN_WORD, second_rescale, second * second_scale)


@v.uncounted
def _add_spans(
    rows: few.Rows, integers: _Integers, cache: Packed, task: Task, sizes: Sizes, score_scale: float
) -> None:
    for first_slot in range(0, task.first_position + task.num_tokens + LAG, SPAN):
        for token in range(task.num_tokens):
            own_end = task.first_position + token + 1 + LAG
            if own_end <= max(first_slot, FIRST_SLOTS):
                continue
            end_row = (token + 1) * sizes.group
            for row in range(token * sizes.group, end_row, 2):
                _add_span(rows, integers, row, row + 1 < end_row, cache, first_slot, own_end, score_scale)


@v.inlined
def add_packed(rows: few.Rows, cache: Packed, task: Task, sizes: Sizes, score_scale: float) -> None:
    """Takes in the packed slots. The rows must take these first, since their totals are out of order meanwhile."""
    num_rows = task.num_tokens * sizes.group
    _add_spans(rows, _round_queries(rows, num_rows, sizes.key), cache, task, sizes, score_scale)
    for row in range(num_rows):
        for at in range(row * rows.row_size, row * rows.row_size + sizes.value, RUN):
            v.store(rows.scores, 0, ONE, runs.load(rows.totals, at, ONE))
            for lane in range(RUN):
                rows.totals[at + _CHANNEL_OF_LANE[lane]] = rows.scores[lane]
