"""A task of the CPU's attention that has fewer rows than a register has lanes, as in decode.

It takes two rows of a token at a time, and a register's lanes are channels. A task with no more rows than that widens
the cache in registers. A larger one widens each chunk once, for all of its rows.
"""

from typing import Any, NamedTuple

import numpy as np

from attention_backends.kernels.gqa.cpu_task import (
    CHUNK,
    LOWEST_SCORE,
    Layout,
    Scales,
    Sizes,
    Task,
    aligned_zeros,
    head_start,
    index_of_row,
    read_chunk,
    sink_weight,
    soft_capped,
)
from quant_methods.kernels.simd import runs
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.instructions import RUN
from quant_methods.kernels.simd.vectors import LANES, ONE, WIDE, Array, Offsets

SPAN = 64  # Positions that go from the cache into registers between two updates of the softmax.
BOTH_ROWS = (0, SPAN)  # In `Rows.scores`.
REGISTERS_FOR_SPAN = tuple(range(0, SPAN, WIDE))
REGISTERS_FOR_CHUNK = tuple(range(0, CHUNK, WIDE))

_PLACES = np.arange(SPAN, dtype=np.float32)


class Rows(NamedTuple):
    """A task's float32 state. A register may reach past a key, where the query is zero, or past a value."""

    slot_size: int
    row_size: int  # The slot's size, rounded up to whole passes.
    chunk: Array  # [CHUNK, slot size]
    chunk_starts: Array  # int64 [CHUNK]: where each position begins in it.
    starts: Array  # int64 [2, SPAN]: where each position begins in the cache, and each of those to prefetch.
    scores: Array  # [2, SPAN]: two rows', and then their weights.
    queries: Array  # [rows + 1, row size], so that rows can be read in twos.
    totals: Array  # Likewise: each row's sum of weight * value.
    max_scores: Array  # [rows]
    weight_sums: Array  # [rows, WIDE]: a row's lanes are added up only at the end.


@v.inlined
def four_from(starts: Array, j: int) -> Offsets:
    return v.element(starts, j), v.element(starts, j + 1), v.element(starts, j + 2), v.element(starts, j + 3)


@v.inlined
def _score(rows: Rows, row: int, source: Array, starts: Array, key_size: int, high: int, prefetches: bool) -> None:
    """scores[r, j] = query (row + r) . key j, for j < high. They count in the source's unit."""
    two_queries = (row * rows.row_size, (row + 1) * rows.row_size)
    for j in range(0, high, 4):
        four_keys = four_from(starts, j)
        products = v.wide_zeros(two_queries, four_keys)
        for channel in range(0, key_size, RUN):
            if prefetches:
                runs.prefetch(source, channel, four_from(starts, SPAN + j))
            queries = runs.load(rows.queries, channel, two_queries)
            products = runs.add_products(products, queries, runs.load(source, channel, four_keys))
        v.store(rows.scores, j, BOTH_ROWS, v.split(v.fold(products)))


@v.inlined
def to_weights(rows: Rows, row: int, scores: Any, registers: Offsets, low: int, high: int) -> tuple[Any, Any]:
    """Updates a row's softmax with the scores low <= j < high. Returns their weights, and the earlier ones' factor."""
    if high - low < len(registers) * WIDE:
        j = v.wide_load(_PLACES, 0, registers)
        is_seen = v.minimum(j - low, (high - 1) - j) + 0.5  # By its sign.
        scores = v.minimum(scores, is_seen * np.inf)
    old_max = v.wide_splat(rows.max_scores, row, ONE)
    new_max = max(v.element(rows.max_scores, row), v.largest(scores))
    rows.max_scores[row] = new_max
    rescale = v.exp(old_max - new_max)
    weights = v.exp(scores - new_max)
    v.store(
        rows.weight_sums, row * WIDE, ONE, v.wide_load(rows.weight_sums, row * WIDE, ONE) * rescale + v.added(weights)
    )
    return weights, rescale


@v.inlined
def add_to_totals(rows: Rows, row: int, channel: int, rescale: Any, sums: Any) -> None:
    """For one run of channels."""
    at = row * rows.row_size + channel
    v.store(rows.totals, at, ONE, runs.load(rows.totals, at, ONE) * rescale + sums)


@v.inlined
def _weigh(rows: Rows, row: int, at: int, registers: Offsets, low: int, high: int, unit: float, scales: Scales) -> Any:
    """Turns the row's scores, which begin at `at`, into weights. Returns the factor for its earlier values."""
    scores = soft_capped(v.wide_load(rows.scores, at, registers) * (scales.scores * unit), scales.soft_cap)
    weights, rescale = to_weights(rows, row, scores, registers, low, high)
    v.store(rows.scores, at, ONE, weights)
    return rescale


@v.inlined
def add_values(
    rows: Rows,
    row: int,
    cache: Array,
    source: Array,
    starts: Array,
    registers: Offsets,
    low: int,
    high: int,
    sizes: Sizes,
    scales: Scales,
) -> None:
    """Two rows of a token, or its last, take in the positions low <= j < high, whose scores are in `rows.scores`.

    The positions lie in `source`, in the order and the unit of `cache`. `registers` can hold a span or a chunk.
    """
    prefetches = len(registers) == len(REGISTERS_FOR_SPAN)
    has_second = (row + 1) % sizes.group != 0
    unit = runs.unit_of(cache)
    first_rescale = second_rescale = _weigh(rows, row, 0, registers, low, high, unit, scales)
    if has_second:
        second_rescale = _weigh(rows, row + 1, SPAN, registers, low, high, unit, scales)

    value_at = 0 if sizes.key == rows.slot_size else sizes.key
    for channel in range(0, sizes.value, RUN):
        first = second = v.wide_zeros(ONE, runs.REGISTERS)
        for j in range(low, high):
            if prefetches:
                runs.prefetch(source, v.element(starts, SPAN + j) + value_at + channel, ONE)
            values = runs.load(source, v.element(starts, j) + value_at + channel, ONE)
            first += values * v.wide_splat(rows.scores, j, ONE)
            second += values * v.wide_splat(rows.scores, SPAN + j, ONE)
        add_to_totals(rows, row, channel, first_rescale, runs.out_of_order_of(cache, first) * unit)
        if has_second:
            add_to_totals(rows, row + 1, channel, second_rescale, runs.out_of_order_of(cache, second) * unit)


@v.serial
def start(query: Array, layout: Layout, task: Task, sizes: Sizes) -> Rows:
    row_size = v.ceil_div(layout.slot_size, RUN) * RUN
    num_rows = task.num_tokens * sizes.group
    rows = Rows(
        layout.slot_size,
        row_size,
        aligned_zeros(CHUNK * layout.slot_size + RUN),
        np.arange(CHUNK) * layout.slot_size,
        np.empty(2 * SPAN, np.int64),
        aligned_zeros(2 * SPAN),
        aligned_zeros((num_rows + 1) * row_size),
        aligned_zeros((num_rows + 1) * row_size),
        np.full(num_rows, LOWEST_SCORE),
        aligned_zeros(num_rows * WIDE),
    )
    for row in range(num_rows):
        source = index_of_row(task, layout.kv_heads, sizes.group, row) * sizes.key
        for channel in range(0, sizes.key, LANES):
            v.store(rows.queries, row * row_size + channel, ONE, v.load(query, source + channel, ONE))
    return rows


@v.uncounted
def add_chunk(rows: Rows, first: int, num_positions: int, task: Task, sizes: Sizes, scales: Scales) -> None:
    """Takes in the positions from `first` on, which are in `rows.chunk`."""
    chunk, starts = rows.chunk, rows.chunk_starts
    for token in range(task.num_tokens):
        # The token sees the chunk's positions j with low <= j < high.
        own_end = task.first_position + token + 1 - first
        low = max(own_end - sizes.window, 0)
        high = min(own_end, num_positions)
        if low >= high:
            continue
        for row in range(token * sizes.group, (token + 1) * sizes.group, 2):
            _score(rows, row, chunk, starts, sizes.key, high, False)
            add_values(rows, row, chunk, chunk, starts, REGISTERS_FOR_CHUNK, low, high, sizes, scales)


@v.inlined
def advance(starts: Array, layout: Layout, block_ids: Array, kv_head: int, first: int, end: int) -> None:
    """Moves the second span of `starts` into the first's place, and gives it the positions from `first` on.

    Past `end` it repeats a position, since no other slot is known to hold numbers.
    """
    for j in range(SPAN):
        starts[j] = starts[SPAN + j]
    end_at = SPAN + min(max(end - first, 0), SPAN)
    block_index, slot = divmod(first, layout.block_size)
    at = SPAN
    while at < end_at:
        slot_at = head_start(layout, block_ids, kv_head, block_index) + slot * layout.slot_stride
        of_block = starts[at : min(at + layout.block_size - slot, end_at)]
        for j in range(len(of_block)):
            of_block[j] = slot_at + j * layout.slot_stride
        at += len(of_block)
        block_index += 1
        slot = 0
    starts[end_at:].fill(starts[SPAN])


@v.inlined
def is_decode_in_whole_runs(task: Task, sizes: Sizes) -> bool:
    return task.num_tokens == 1 and sizes.key % RUN == 0 and sizes.value % RUN == 0


@v.inlined
def order_queries(rows: Rows, num_rows: int, cache: Array) -> None:
    for at in range(0, num_rows * rows.row_size, RUN):
        v.store(rows.queries, at, ONE, runs.into_order_of(cache, runs.load(rows.queries, at, ONE)))


@v.uncounted
def add_in_chunks(
    rows: Rows, cache: Array, layout: Layout, block_ids: Array, task: Task, sizes: Sizes, scales: Scales
) -> None:
    """As `add_context`, for any task."""
    oldest = max(task.first_position + 1 - sizes.window, 0)
    end = task.first_position + task.num_tokens
    for first in range(oldest, end, CHUNK):
        read_chunk(cache, layout, block_ids, task.kv_head, first, end, rows.chunk)
        add_chunk(rows, first, CHUNK, task, sizes, scales)


@v.uncounted
def add_context(
    rows: Rows, cache: Array, layout: Layout, block_ids: Array, task: Task, sizes: Sizes, scales: Scales
) -> None:
    """Takes in all that the rows see of a cache. `block_ids` begins with the request's row of the block table."""
    if sizes.group > 2 or not is_decode_in_whole_runs(task, sizes):
        add_in_chunks(rows, cache, layout, block_ids, task, sizes, scales)
        return
    end = task.first_position + 1
    oldest = max(end - sizes.window, 0)
    order_queries(rows, sizes.group, cache)
    advance(rows.starts, layout, block_ids, task.kv_head, oldest, end)
    for first in range(oldest, end, SPAN):
        advance(rows.starts, layout, block_ids, task.kv_head, first + SPAN, end)
        high = min(end - first, SPAN)
        _score(rows, 0, cache, rows.starts, sizes.key, high, True)
        add_values(rows, 0, cache, cache, rows.starts, REGISTERS_FOR_SPAN, 0, high, sizes, scales)


@v.serial
def finish(rows: Rows, out: Array, kv_heads: int, task: Task, sizes: Sizes, scales: Scales) -> None:
    """Fills the task's rows of `out`."""
    for row in range(task.num_tokens * sizes.group):
        (weight_sum,) = v.sums(v.wide_load(rows.weight_sums, row * WIDE, ONE))
        factor = scales.values / (weight_sum + sink_weight(scales, task, sizes.group, row, rows.max_scores[row]))
        target = index_of_row(task, kv_heads, sizes.group, row) * sizes.value
        for channel in range(0, sizes.value, LANES):
            v.store(out, target + channel, ONE, v.load(rows.totals, row * rows.row_size + channel, ONE) * factor)
