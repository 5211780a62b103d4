"""Attention over the 4-bit cache on the CPU, from the parts of GQA's.

A task has one softmax for each row, to which it adds the first tokens, the packed ones and the recent ones. Its queries
see the first two as queries RECENT_TOKENS earlier would, so for those the task is moved back by that much.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from attention_backends.kernels.gqa import cpu_few_rows as few
from attention_backends.kernels.gqa import cpu_many_rows as many
from attention_backends.kernels.gqa.cpu_task import (
    CHUNK,
    NO_WINDOW,
    Fields,
    Layout,
    Scales,
    Sizes,
    Task,
    cut_into_runs,
    eight_offsets,
    head_start,
    task_and_request,
)
from attention_backends.kernels.int4.cpu_write import SlotShape
from attention_backends.kernels.int4.layout import (
    BLOCK_MULTIPLE,
    FIRST_SLOTS,
    FIRST_TOKENS,
    LAG,
    RECENT_TOKENS,
    SLOTS_PER_FP16_ROW,
)
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.vectors import LANES, ONE, WIDE, Array

# A code is moved to the top of its lane's 32 bits or of its byte, which brings its sign along. It then counts so much.
_LOW_UNIT = np.float32(2.0**-28)
_HIGH_UNIT = np.float32(2.0**-4)

_SLOTS = BLOCK_MULTIPLE  # That decode takes at a time.
_REGISTERS_FOR_SLOTS = tuple(range(0, _SLOTS, WIDE))
_FOUR_REGISTERS = tuple(range(0, 4 * WIDE, WIDE))
_REGISTERS_FOR_SCALES = tuple(range(0, 2 * _SLOTS, WIDE))
_LINES_OF_SCALES = tuple(range(0, 2 * _SLOTS, 32))


class Packed(NamedTuple):
    """One request's part of the packed cache, under one key head. The arrays are all the same memory."""

    fp8: Array
    nibbles: Array
    fp16: Array
    layout: Layout  # In bytes.
    shape: SlotShape
    block_ids: Array
    kv_head: int


@v.inlined
def _low_codes(nibbles: Any) -> Any:
    return v.to_float(nibbles << 28)


@v.inlined
def _high_codes(nibbles: Any) -> Any:
    return v.to_float(nibbles & -16)


@v.inlined
def _locate(cache: Packed, slot: int) -> tuple[int, int]:
    """Where the codes of one of the request's slots begin, in bytes, and where its scales do, in halves."""
    block_index, place = divmod(slot, cache.layout.block_size)
    head_at = head_start(cache.layout, cache.block_ids, cache.kv_head, block_index)
    scales_at = (head_at + cache.layout.block_size * cache.shape.code_bytes) // 2
    return head_at + place * cache.shape.code_bytes, scales_at + 2 * place


@v.inlined
def _read_first_tokens(cache: Packed, row_size: int, num_tokens: int, chunk: Array) -> None:
    for token in range(num_tokens):
        codes_at, _ = _locate(cache, token * SLOTS_PER_FP16_ROW)
        for i in range(0, row_size, WIDE):
            v.store(chunk, token * row_size + i, ONE, v.wide_load(cache.fp16, codes_at // 2 + i, ONE))


@v.uncounted
def _read_packed(cache: Packed, row_size: int, first_slot: int, num_slots: int, chunk: Array, scales: Array) -> None:
    """Widens slots of one block into `chunk`, with `scales` for scratch. It reads the scales of four at a time."""
    shape = cache.shape
    codes_at, scales_at = _locate(cache, first_slot)
    for i in range(0, 2 * num_slots, LANES):
        v.store(scales, i, ONE, v.load(cache.fp16, scales_at + i, ONE))
    for slot in range(num_slots):
        source = codes_at + slot * shape.code_bytes
        target = slot * row_size
        low_scale = scales[2 * slot] * _LOW_UNIT
        high_scale = scales[2 * slot + (shape.rope_size == 0)] * _HIGH_UNIT
        for i in range(0, shape.nibble_bytes, WIDE):
            nibbles = v.wide_load(cache.nibbles, source + i, ONE)
            v.store(chunk, target + i, ONE, _low_codes(nibbles) * low_scale)
            v.store(chunk, target + shape.nibble_bytes + i, ONE, _high_codes(nibbles) * high_scale)
        for i in range(0, shape.rope_size, WIDE):
            rope = v.wide_load(cache.fp8, source + shape.nibble_bytes + i, ONE)
            v.store(chunk, target + shape.head_size + i, ONE, rope * scales[2 * slot + 1])


@v.uncounted
def _add_older_to_many_rows(rows: many.Rows, cache: Packed, task: Task, sizes: Sizes, scales: Scales) -> None:
    """The rows share each chunk, so it is widened once."""
    end = task.first_position + task.num_tokens
    num_first = min(end, FIRST_TOKENS)
    _read_first_tokens(cache, rows.slot_size, num_first, rows.chunk)
    many.add_chunk(rows, 0, num_first, task, sizes, scales)
    slot = FIRST_SLOTS
    while slot < end + LAG:
        num_slots = min(CHUNK - slot % CHUNK, end + LAG - slot)
        _read_packed(cache, rows.slot_size, slot, num_slots, rows.chunk, rows.scores)
        many.add_chunk(rows, slot - LAG, num_slots, task, sizes, scales)
        slot += num_slots


@v.inlined
def _score_two_rows(rows: few.Rows, row: int, nibbles: Array, codes_at: int, size: int, scores: Array) -> None:
    """scores[r, j] = query (row + r) . the key codes of slot j."""
    eight_keys = eight_offsets(size)
    query_at = row * rows.slot_size
    for j in range(0, _SLOTS, LANES):
        first = v.wide_zeros(ONE, eight_keys)
        second = v.wide_zeros(ONE, eight_keys)
        for channel in range(0, size, WIDE):
            keys = _low_codes(v.wide_load(nibbles, codes_at + j * size + channel, eight_keys))
            first += keys * v.wide_load(rows.queries, query_at + channel, ONE)
            second += keys * v.wide_load(rows.queries, query_at + rows.slot_size + channel, ONE)
        v.store(scores, j, ONE, v.fold(first))
        v.store(scores, _SLOTS + j, ONE, v.fold(second))


@v.inlined
def _to_scaled_weights(
    rows: few.Rows, row: int, scores: Array, at: int, key_scales: Any, value_scales: Any, low: int, high: int
) -> float:
    """Turns one row's products into the weights of the values' codes. Returns the factor for its earlier values."""
    v.store(scores, at, ONE, v.wide_load(scores, at, _REGISTERS_FOR_SLOTS) * key_scales)
    for j in range(low):
        scores[at + j] = -np.inf
    for j in range(high, _SLOTS):
        scores[at + j] = -np.inf
    rescale = few.to_weights(scores, at, _REGISTERS_FOR_SLOTS, rows.max_scores, rows.weight_sums, row)
    v.store(scores, at, ONE, v.wide_load(scores, at, _REGISTERS_FOR_SLOTS) * value_scales)
    return rescale


@v.uncounted
def _add_packed_to_two_rows(
    rows: few.Rows, row: int, has_second: bool, cache: Packed, first_slot: int, end: int, score_scale: float
) -> None:
    """Takes _SLOTS slots, as far as they hold codes and lie before `end`. The codes are widened only in registers."""
    size = cache.shape.head_size
    low = max(FIRST_SLOTS - first_slot, 0)
    high = min(end - first_slot, _SLOTS)
    codes_at, scales_at = _locate(cache, first_slot)
    next_codes_at, next_scales_at = _locate(cache, min(first_slot + _SLOTS, end - 1))
    weights = rows.chunk  # [2, _SLOTS]
    _score_two_rows(rows, row, cache.nibbles, codes_at, size, weights)

    key_scales, value_scales = v.unzip(v.wide_load(cache.fp16, scales_at, _REGISTERS_FOR_SCALES))
    key_scales = key_scales * (score_scale * _LOW_UNIT)
    value_scales = value_scales * _HIGH_UNIT
    first_rescale = _to_scaled_weights(rows, row, weights, 0, key_scales, value_scales, low, high)
    second_rescale = np.float32(1)
    if has_second:
        second_rescale = _to_scaled_weights(rows, row + 1, weights, _SLOTS, key_scales, value_scales, low, high)

    v.prefetch(cache.fp16, next_scales_at, _LINES_OF_SCALES)
    for channel in range(0, size, 4 * WIDE):
        total_at = row * rows.slot_size + channel
        first = v.wide_load(rows.totals, total_at, _FOUR_REGISTERS) * first_rescale
        second = v.wide_load(rows.totals, total_at + rows.slot_size, _FOUR_REGISTERS) * second_rescale
        for j in range(low, high):
            v.prefetch(cache.nibbles, next_codes_at + j * size + channel, ONE)
            values = _high_codes(v.wide_load(cache.nibbles, codes_at + j * size + channel, _FOUR_REGISTERS))
            first += values * v.wide_splat(weights, j, ONE)
            second += values * v.wide_splat(weights, _SLOTS + j, ONE)
        v.store(rows.totals, total_at, ONE, first)
        if has_second:
            v.store(rows.totals, total_at + rows.slot_size, ONE, second)


@v.uncounted
def _add_older_to_few_rows(rows: few.Rows, cache: Packed, task: Task, sizes: Sizes, scales: Scales) -> None:
    """For GQA. Two rows of a token share the work of widening."""
    end = task.first_position + task.num_tokens
    num_first = min(end, FIRST_TOKENS)
    _read_first_tokens(cache, rows.slot_size, num_first, rows.chunk)
    few.add_chunk(rows, 0, num_first, task, sizes, scales)
    for first_slot in range(0, end + LAG, _SLOTS):
        for token in range(task.num_tokens):
            own_end = task.first_position + token + 1 + LAG
            if own_end <= max(first_slot, FIRST_SLOTS):
                continue
            rows_end = (token + 1) * sizes.group
            for row in range(token * sizes.group, rows_end, 2):
                _add_packed_to_two_rows(rows, row, row + 1 < rows_end, cache, first_slot, own_end, scales.scores)


@v.threaded
def attend(
    query: Array,
    packed: Array,
    layout_fields: Fields,
    recent: Array,
    recent_layout_fields: Fields,
    shape_fields: Fields,
    query_start_loc: Array,
    seq_lens: Array,
    block_table: Array,
    table_width: int,
    recent_table: Array,
    recent_table_width: int,
    out: Array,
    group: int,
    score_scale: float,
    num_threads: int,
) -> None:
    """As the reference, but MLA's query has been rotated and joined to its rotary part, and `out` is left rotated."""
    layout = Layout(*layout_fields)
    recent_layout = Layout(*recent_layout_fields)
    shape = SlotShape(*shape_fields)
    recent_sizes = Sizes(group, shape.head_size + shape.rope_size, shape.head_size, RECENT_TOKENS)
    older_sizes = Sizes(group, recent_sizes.key, recent_sizes.value, NO_WINDOW)
    counter = v.new_counter()
    runs = cut_into_runs(query_start_loc, seq_lens)
    for _ in numba.prange(num_threads):
        scales = Scales(score_scale, 1.0, 0.0, np.empty(0, np.float32))
        for task_id in v.claimed(counter, len(runs) * layout.kv_heads):
            task, request = task_and_request(runs, task_id, layout.kv_heads)
            older_task = Task(task.kv_head, task.first_token, task.num_tokens, task.first_position - RECENT_TOKENS)
            block_ids = block_table[request * table_width :]
            recent_ids = recent_table[request * recent_table_width :]
            cache = Packed(packed, packed.view(np.int8), packed.view(np.int16), layout, shape, block_ids, task.kv_head)
            if task.num_tokens * group < WIDE and not shape.rope_size:
                few_rows = few.start(query, recent_layout, task, recent_sizes)
                _add_older_to_few_rows(few_rows, cache, older_task, older_sizes, scales)
                few.add_context(few_rows, recent, recent_layout, recent_ids, task, recent_sizes, scales)
                few.finish(few_rows, out, layout.kv_heads, task, recent_sizes, scales)
            else:
                many_rows = many.start(query, recent_layout, task, recent_sizes, scales)
                _add_older_to_many_rows(many_rows, cache, older_task, older_sizes, scales)
                many.add_context(many_rows, recent, recent_layout, recent_ids, task, recent_sizes, scales)
                many.finish(many_rows, out, layout.kv_heads, task, recent_sizes, scales)
