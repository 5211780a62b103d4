"""A task of the CPU's attention that has fewer rows than a register has lanes, as in decode.

It takes one row at a time, and a register's lanes are channels. Reading the cache for two query heads at once would
save about 5% of a step, and only in a model with two query heads for each key head.
"""

from typing import Any, NamedTuple

import numpy as np

from attention_backends.kernels.gqa.cpu_task import (
    CHUNK,
    LOWEST_SCORE,
    REGISTERS_FOR_64,
    Layout,
    Scales,
    Sizes,
    Task,
    aligned_zeros,
    eight_offsets,
    index_of_row,
    read_chunk,
    sink_weight,
    soft_capped,
)
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.vectors import LANES, ONE, WIDE, Array, Offsets

_REGISTERS_FOR_CHUNK = tuple(range(0, CHUNK, WIDE))


class Rows(NamedTuple):
    """A task's float32 state. A register may reach past a key, where the query is zero, or past a value."""

    slot_size: int
    chunk: Array  # [CHUNK, slot size]
    scores: Array  # [CHUNK]: one row's, and then its weights.
    queries: Array  # [rows + 1, slot size], so that rows can be read in pairs.
    totals: Array  # Likewise: each row's sum of weight * value.
    max_scores: Array  # [rows]
    weight_sums: Array  # [rows, WIDE]: a row's lanes are added up only at the end.


@v.inlined
def _score(
    queries: Array,
    query_at: int,
    chunk: Array,
    slot_size: int,
    key_size: int,
    scales: Scales,
    low: int,
    high: int,
    scores: Array,
) -> None:
    """scores[j] = query . key j, scaled and capped, for low <= j < high. The others are minus infinity."""
    eight_keys = eight_offsets(slot_size)
    for j in range(0, high, LANES):
        products = v.wide_zeros(ONE, eight_keys)
        for channel in range(0, key_size, WIDE):
            keys = v.wide_load(chunk, j * slot_size + channel, eight_keys)
            products += keys * v.wide_load(queries, query_at + channel, ONE)
        v.store(scores, j, ONE, soft_capped(v.fold(products) * scales.scores, scales.soft_cap))
    for j in range(low):
        scores[j] = -np.inf
    for j in range(high, CHUNK):
        scores[j] = -np.inf


@v.inlined
def to_weights(scores: Array, at: int, registers: Offsets, max_scores: Array, weight_sums: Array, row: int) -> Any:
    """Turns the scores into weights, and updates the row's softmax. Returns the factor for its earlier values."""
    row_scores = v.wide_load(scores, at, registers)
    old_max = max_scores[row]
    new_max = max(old_max, v.largest(row_scores))
    rescale = np.exp(old_max - new_max) if new_max > old_max else np.float32(1)
    v.store(scores, at, ONE, v.exp(row_scores - new_max))
    max_scores[row] = new_max
    weight_sum = v.wide_load(weight_sums, row * WIDE, ONE) * rescale
    for j in registers:
        weight_sum += v.wide_load(scores, at + j, ONE)
    v.store(weight_sums, row * WIDE, ONE, weight_sum)
    return rescale


@v.inlined
def _add_values(
    totals: Array,
    total_at: int,
    rescale: float,
    chunk: Array,
    value_at: int,
    slot_size: int,
    weights: Array,
    low: int,
    high: int,
    registers: Offsets,
) -> None:
    """total = total * rescale + the sum of weights[j] * value j, for the channels that `registers` holds."""
    # Each addition waits for the one before it, so the even and the odd positions have a sum each.
    even = v.wide_load(totals, total_at, registers) * rescale
    odd = v.wide_zeros(ONE, registers)
    for j in range(low, high - 1, 2):
        even += v.wide_load(chunk, value_at + j * slot_size, registers) * v.wide_splat(weights, j, ONE)
        odd += v.wide_load(chunk, value_at + (j + 1) * slot_size, registers) * v.wide_splat(weights, j + 1, ONE)
    if (high - low) % 2:
        last = high - 1
        even += v.wide_load(chunk, value_at + last * slot_size, registers) * v.wide_splat(weights, last, ONE)
    v.store(totals, total_at, registers, even + odd)


@v.serial
def start(query: Array, layout: Layout, task: Task, sizes: Sizes) -> Rows:
    slot_size = layout.slot_size
    num_rows = task.num_tokens * sizes.group
    rows = Rows(
        slot_size,
        aligned_zeros(CHUNK * slot_size + WIDE),
        aligned_zeros(CHUNK),
        aligned_zeros((num_rows + 1) * slot_size),
        aligned_zeros((num_rows + 1) * slot_size),
        np.full(num_rows, LOWEST_SCORE),
        aligned_zeros(num_rows * WIDE),
    )
    for row in range(num_rows):
        source = index_of_row(task, layout.kv_heads, sizes.group, row) * sizes.key
        for channel in range(0, sizes.key, LANES):
            v.store(rows.queries, row * slot_size + channel, ONE, v.load(query, source + channel, ONE))
    return rows


@v.inlined
def add_chunk(rows: Rows, first: int, num_positions: int, task: Task, sizes: Sizes, scales: Scales) -> None:
    """Takes in the positions from `first` on, which are in `rows.chunk`."""
    slot_size, chunk, scores, queries, totals, max_scores, weight_sums = rows
    value_at = sizes.key % slot_size
    whole_64s = sizes.value - sizes.value % 64
    for token in range(task.num_tokens):
        # The token sees the chunk's positions j with low <= j < high.
        own_end = task.first_position + token + 1 - first
        low = max(own_end - sizes.window, 0)
        high = min(own_end, num_positions)
        if low >= high:
            continue
        for row in range(token * sizes.group, (token + 1) * sizes.group):
            at = row * slot_size
            _score(queries, at, chunk, slot_size, sizes.key, scales, low, high, scores)
            rescale = to_weights(scores, 0, _REGISTERS_FOR_CHUNK, max_scores, weight_sums, row)
            for i in range(0, whole_64s, 64):
                _add_values(
                    totals, at + i, rescale, chunk, value_at + i, slot_size, scores, low, high, REGISTERS_FOR_64
                )
            for i in range(whole_64s, sizes.value, WIDE):
                _add_values(totals, at + i, rescale, chunk, value_at + i, slot_size, scores, low, high, ONE)


@v.uncounted
def add_context(
    rows: Rows, cache: Array, layout: Layout, block_ids: Array, task: Task, sizes: Sizes, scales: Scales
) -> None:
    """Takes in all that the rows see of a cache. `block_ids` begins with the request's row of the block table."""
    oldest = max(task.first_position + 1 - sizes.window, 0)
    end = task.first_position + task.num_tokens
    for first in range(oldest, end, CHUNK):
        read_chunk(cache, layout, block_ids, task.kv_head, first, end, rows.chunk)
        add_chunk(rows, first, CHUNK, task, sizes, scales)


@v.serial
def finish(rows: Rows, out: Array, kv_heads: int, task: Task, sizes: Sizes, scales: Scales) -> None:
    """Fills the task's rows of `out`."""
    for row in range(task.num_tokens * sizes.group):
        (weight_sum,) = v.sums(v.wide_load(rows.weight_sums, row * WIDE, ONE))
        factor = scales.values / (weight_sum + sink_weight(scales, task, sizes.group, row, rows.max_scores[row]))
        target = index_of_row(task, kv_heads, sizes.group, row) * sizes.value
        for channel in range(0, sizes.value, LANES):
            v.store(out, target + channel, ONE, v.load(rows.totals, row * rows.slot_size + channel, ONE) * factor)
