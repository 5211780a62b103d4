"""The 4-bit cache's rotation and its two writes, on the CPU. codec.py and reference.py say what each computes."""

from typing import Any, NamedTuple

import numba
import numpy as np

from attention_backends.kernels.e4m3 import FP8_MAX
from attention_backends.kernels.gqa.cpu_task import Fields, Layout, head_start
from attention_backends.kernels.int4.layout import FIRST_SLOTS, LAG, LARGEST, PEAK_STEPS, SLOTS_PER_FP16_ROW
from quant_methods.kernels.simd import threads
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.vectors import LANES, ONE, WIDE, Array

# Hadamard's matrix for one register, row by row.
_SIGNS = np.array([(-1) ** (row & column).bit_count() for row in range(LANES) for column in range(LANES)], np.float32)


class SlotShape(NamedTuple):
    """`RowShape`, with its sizes worked out."""

    head_size: int
    rope_size: int
    nibble_bytes: int
    code_bytes: int


@v.inlined
def _copy(source: Array, source_at: int, target: Array, target_at: int, count: int) -> None:
    for i in range(0, count, LANES):
        v.store(target, target_at + i, ONE, v.load(source, source_at + i, ONE))


@v.inlined
def _rotate_in_place(vector: Array, at: int, size: int) -> None:
    for i in range(at, at + size, LANES):
        total = v.zeros(ONE, ONE)
        for lane in range(LANES):
            total += v.splat(vector, i + lane, ONE) * v.load(_SIGNS, lane * LANES, ONE)
        v.store(vector, i, ONE, total * size**-0.5)
    gap = LANES
    while gap < size:
        for pair_at in range(at, at + size, 2 * gap):
            for i in range(pair_at, pair_at + gap, LANES):
                left = v.load(vector, i, ONE)
                right = v.load(vector, i + gap, ONE)
                v.store(vector, i, ONE, left + right)
                v.store(vector, i + gap, ONE, left - right)
        gap *= 2


@v.uncounted
def _rotate_vector(vectors: Array, at: int, size: int, out: Array) -> None:
    _rotate_in_place(vectors, at, size)
    _copy(vectors, at, out, at, size)


@v.threaded
def rotate(vectors: Array, out: Array, size: int, stride: int) -> None:
    """A vector begins every `stride` numbers, in both arrays. `vectors` is float32, and is overwritten."""
    if len(vectors) < threads.MANY_ELEMENTS:
        for index in range(len(vectors) // stride):
            _rotate_vector(vectors, index * stride, size, out)
    else:
        for index in numba.prange(len(vectors) // stride):
            _rotate_vector(vectors, np.int64(index) * stride, size, out)


@v.serial
def _write_token(
    recent: Array, layout: Layout, first: Array, second: Array, shape: SlotShape, token: int, slot_id: int
) -> None:
    block_id, slot = divmod(slot_id, layout.block_size)
    if not 0 <= block_id < layout.num_blocks:
        return
    second_size = layout.slot_size - shape.head_size
    row = np.empty(layout.slot_size, np.float32)
    for head in range(layout.kv_heads):
        source = token * layout.kv_heads + head
        _copy(first, source * shape.head_size, row, 0, shape.head_size)
        _copy(second, source * second_size, row, shape.head_size, second_size)
        _rotate_in_place(row, 0 if shape.rope_size else shape.head_size, shape.head_size)
        target = block_id * layout.block_stride + head * layout.head_stride + slot * layout.slot_stride
        for i in range(0, layout.slot_size, LANES):
            v.store(recent, target + i, ONE, v.clamp(v.nan_to_zero(v.load(row, i, ONE)), -LARGEST, LARGEST))


@v.threaded
def write_recent(
    recent: Array, layout_fields: Fields, first: Array, second: Array, shape_fields: Fields, slots: Array
) -> None:
    """A slot outside the cache is skipped."""
    layout = Layout(*layout_fields)
    shape = SlotShape(*shape_fields)
    if len(first) < threads.MANY_ELEMENTS:
        for token in range(len(slots)):
            _write_token(recent, layout, first, second, shape, token, slots[token])
    else:
        for token in numba.prange(len(slots)):
            _write_token(recent, layout, first, second, shape, np.int64(token), slots[token])


@v.inlined
def _peak(recent: Array, at: int, size: int) -> float:
    """The number of the largest size, with its sign."""
    highest = v.wide_zeros(ONE, ONE)
    deepest = v.wide_zeros(ONE, ONE)
    for i in range(at, at + size, WIDE):
        numbers = v.wide_load(recent, i, ONE)
        highest = v.maximum(highest, numbers)
        deepest = v.maximum(deepest, 0.0 - numbers)
    return -v.largest(deepest) if v.largest(deepest) >= v.largest(highest) else v.largest(highest)


@v.inlined
def _codes(recent: Array, at: int, factor: float) -> Any:
    return v.to_integer(v.clamp(v.wide_load(recent, at, ONE) * factor, -8.0, 7.0))


@v.inlined
def _best_grid(recent: Array, at: int, size: int) -> tuple[Any, Any]:
    """The factor that turns the vector into its codes, and their scale."""
    peak = _peak(recent, at, size)
    if peak == 0:
        return np.float32(0), np.float32(0)
    best_fit = best_factor = best_overlap = np.float32(0)
    for steps in PEAK_STEPS:
        factor = np.float32(-steps) / peak
        overlaps = v.wide_zeros(ONE, ONE)
        code_squares = v.wide_zeros(ONE, ONE)
        for i in range(at, at + size, WIDE):
            codes = v.to_float(_codes(recent, i, factor))
            overlaps += codes * v.wide_load(recent, i, ONE)
            code_squares += codes * codes
        (overlap,) = v.sums(overlaps)
        fit = overlap * overlap / v.sums(code_squares)[0]
        if fit > best_fit:
            best_fit, best_factor, best_overlap = fit, factor, overlap
    squares = v.wide_zeros(ONE, ONE)
    for i in range(at, at + size, WIDE):
        squares += v.wide_load(recent, i, ONE) * v.wide_load(recent, i, ONE)
    return best_factor, v.sums(squares)[0] / best_overlap


@v.inlined
def _encode(recent: Array, at: int, shape: SlotShape, packed: Array, codes_at: int, scales: Array) -> None:
    """Writes a row's codes into `packed`, and its scales to the start of `scales`, which is FP16 and has LANES."""
    exact_scales = np.zeros(LANES, np.float32)
    second_at = at + shape.head_size
    low_factor, exact_scales[0] = _best_grid(recent, at, shape.head_size)
    if shape.rope_size:
        high_factor = low_factor
        exact_scales[1] = abs(_peak(recent, second_at, shape.rope_size)) / np.float32(FP8_MAX)
    else:
        high_factor, exact_scales[1] = _best_grid(recent, second_at, shape.head_size)
    _copy(exact_scales, 0, scales, 0, LANES)
    _copy(scales, 0, exact_scales, 0, LANES)  # The rotary part is divided by its scale as that is stored.

    nibbles = packed.view(np.int8)
    for i in range(0, shape.nibble_bytes, WIDE):
        low = _codes(recent, at + i, low_factor)
        high = _codes(recent, at + shape.nibble_bytes + i, high_factor)
        v.store(nibbles, codes_at + i, ONE, (low & 15) + (high << 4))
    for i in range(0, shape.rope_size, LANES):
        v.store(packed, codes_at + shape.nibble_bytes + i, ONE, v.load(recent, second_at + i, ONE) / exact_scales[1])


@v.serial
def _pack_row(
    packed: Array,
    layout: Layout,
    recent: Array,
    recent_layout: Layout,
    shape: SlotShape,
    query_start_loc: Array,
    seq_lens: Array,
    recent_table: Array,
    table_width: int,
    slots: Array,
    task: int,
) -> None:
    """A task is one token under one key head."""
    halves = packed.view(np.int16)
    slot_halves = shape.code_bytes // 2
    token, head = divmod(task, layout.kv_heads)
    block_id, slot = divmod(slots[token], layout.block_size)
    if not 0 <= block_id < layout.num_blocks:
        return
    request = np.searchsorted(query_start_loc, token, side="right") - 1
    position = seq_lens[request] - (query_start_loc[request + 1] - token)
    source = position // SLOTS_PER_FP16_ROW if position < FIRST_SLOTS else position - LAG
    source_index, source_slot = divmod(source, recent_layout.block_size)
    row_at = head_start(recent_layout, recent_table[request * table_width :], head, source_index)
    row_at += source_slot * recent_layout.slot_stride

    head_at = block_id * layout.block_stride + head * layout.head_stride
    codes_at = head_at + slot * shape.code_bytes
    scales = np.zeros(LANES, np.int16)
    if position < FIRST_SLOTS:
        first_channel = position % SLOTS_PER_FP16_ROW * slot_halves
        for i in range(slot_halves):
            is_in_row = first_channel + i < recent_layout.slot_size
            halves[codes_at // 2 + i] = recent[row_at + first_channel + i] if is_in_row else 0
    else:
        _encode(recent, row_at, shape, packed, codes_at, scales)
    scales_at = (head_at + layout.block_size * shape.code_bytes) // 2 + 2 * slot
    halves[scales_at] = scales[0]
    halves[scales_at + 1] = scales[1]


@v.threaded
def pack(
    packed: Array,
    layout_fields: Fields,
    recent: Array,
    recent_layout_fields: Fields,
    shape_fields: Fields,
    query_start_loc: Array,
    seq_lens: Array,
    recent_table: Array,
    table_width: int,
    slots: Array,
) -> None:
    """A slot outside the cache is skipped."""
    layout = Layout(*layout_fields)
    recent_layout = Layout(*recent_layout_fields)
    shape = SlotShape(*shape_fields)
    num_tasks = query_start_loc[len(seq_lens)] * layout.kv_heads
    if num_tasks * recent_layout.slot_size * len(PEAK_STEPS) < threads.MANY_ELEMENTS:
        for task in range(num_tasks):
            _pack_row(
                packed,
                layout,
                recent,
                recent_layout,
                shape,
                query_start_loc,
                seq_lens,
                recent_table,
                table_width,
                slots,
                task,
            )
    else:
        for task in numba.prange(num_tasks):
            _pack_row(
                packed,
                layout,
                recent,
                recent_layout,
                shape,
                query_start_loc,
                seq_lens,
                recent_table,
                table_width,
                slots,
                np.int64(task),
            )
