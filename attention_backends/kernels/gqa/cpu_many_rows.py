"""A task of the CPU's attention that has many rows, as in prefill.

It takes a tile of rows at a time, and a register's lanes are rows. So no sum or maximum crosses lanes.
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
    eight_offsets,
    index_of_row,
    read_chunk,
    sink_weight,
    soft_capped,
)
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.vectors import LANES, ONE, WIDE, Array

_TILE = 2 * WIDE  # Rows that go side by side.
_REGISTERS_FOR_TILE = (0, WIDE)
_PASS = WIDE // 2  # Keys, or channels of the values, that one pass over a tile takes. The registers hold no more.
_CHANNELS_OF_PASS = tuple(range(_PASS))
_REGISTERS_FOR_PASS = tuple(range(0, _PASS * _TILE, WIDE))
_HIDING_PENALTY = np.float32(1e32)  # It takes a score far below LOWEST_SCORE.


class Rows(NamedTuple):
    """A task's float32 state, for its rows and those that fill its last tile."""

    slot_size: int
    chunk: Array  # [CHUNK, slot size]. It also holds one row on its way in or out.
    scores: Array  # [CHUNK, _TILE]: one tile's, and then its weights.
    queries: Array  # [tiles, key size, _TILE]
    totals: Array  # [tiles, value size, _TILE]: the sums of weight * value.
    max_scores: Array  # [rows]
    weight_sums: Array  # [rows]
    token_of_row: Array  # [rows]


@v.inlined
def _first_channel_of(row: int, size: int) -> int:
    """In an array of [tiles, size, _TILE]."""
    return (row - row % _TILE) * size + row % _TILE


@v.inlined
def _score(
    queries: Array, tile_at: int, chunk: Array, num_positions: int, slot_size: int, key_size: int, scores: Array
) -> None:
    """scores[j, row] = query . key j, for a tile's rows."""
    keys_of_pass = eight_offsets(slot_size)[:_PASS]
    for j in range(0, num_positions, _PASS):
        products = v.wide_zeros(keys_of_pass, _REGISTERS_FOR_TILE)
        for channel in range(key_size):
            tile = v.wide_load(queries, tile_at + channel * _TILE, _REGISTERS_FOR_TILE)
            products += v.spread(v.wide_splat(chunk, j * slot_size + channel, keys_of_pass), tile) * tile
        v.store(scores, j * _TILE, ONE, products)


@v.inlined
def _hide(scores: Any, age: Any, window: int) -> Any:
    """Keeps the scores whose `age`, a row's position less the key's, is 0 to window - 1. It lowers the rest."""
    distance_outside = v.maximum(v.maximum(0.0 - age, age - (window - 1)), 0.0)
    return scores - distance_outside * _HIDING_PENALTY


@v.inlined
def _to_weights(
    scores: Array, num_positions: int, new_max: Any, max_scores: Array, weight_sums: Array, row: int
) -> Any:
    """Turns the scores into weights, and updates the tile's softmax. Returns the factors for its earlier values."""
    rescale = v.exp(v.wide_load(max_scores, row, _REGISTERS_FOR_TILE) - new_max)
    weight_sum = v.wide_load(weight_sums, row, _REGISTERS_FOR_TILE) * rescale
    for j in range(num_positions):
        weights = v.exp(v.wide_load(scores, j * _TILE, _REGISTERS_FOR_TILE) - new_max)
        v.store(scores, j * _TILE, ONE, weights)
        weight_sum += weights
    v.store(max_scores, row, ONE, new_max)
    v.store(weight_sums, row, ONE, weight_sum)
    return rescale


@v.inlined
def _add_values(
    totals: Array,
    tile_at: int,
    rescale: Any,
    chunk: Array,
    value_at: int,
    num_positions: int,
    slot_size: int,
    value_size: int,
    weights: Array,
) -> None:
    """total = total * rescale + the sum of weights[j, row] * value j, for a tile's rows."""
    for channel in range(0, value_size, _PASS):
        total = v.wide_load(totals, tile_at + channel * _TILE, _REGISTERS_FOR_PASS) * rescale
        for j in range(num_positions):
            tile = v.wide_load(weights, j * _TILE, _REGISTERS_FOR_TILE)
            total += v.spread(v.wide_splat(chunk, value_at + j * slot_size + channel, _CHANNELS_OF_PASS), tile) * tile
        v.store(totals, tile_at + channel * _TILE, ONE, total)


@v.serial
def start(query: Array, layout: Layout, task: Task, sizes: Sizes, scales: Scales) -> Rows:
    num_rows = task.num_tokens * sizes.group
    padded_rows = (num_rows + _TILE - 1) // _TILE * _TILE
    rows = Rows(
        layout.slot_size,
        aligned_zeros(CHUNK * layout.slot_size),
        aligned_zeros(CHUNK * _TILE),
        aligned_zeros(padded_rows * sizes.key),
        aligned_zeros(padded_rows * sizes.value),
        np.full(padded_rows, LOWEST_SCORE),
        np.zeros(padded_rows, np.float32),
        np.zeros(padded_rows, np.float32),
    )
    for row in range(num_rows):
        rows.token_of_row[row] = row // sizes.group
        source = index_of_row(task, layout.kv_heads, sizes.group, row) * sizes.key
        for channel in range(0, sizes.key, LANES):
            v.store(rows.chunk, channel, ONE, v.load(query, source + channel, ONE) * scales.scores)
        target = _first_channel_of(row, sizes.key)
        for channel in range(sizes.key):
            rows.queries[target + channel * _TILE] = rows.chunk[channel]
    return rows


@v.uncounted
def add_chunk(rows: Rows, first: int, max_positions: int, task: Task, sizes: Sizes, scales: Scales) -> None:
    """Takes in the positions from `first` on, which are in `rows.chunk`."""
    slot_size, chunk, scores, queries, totals, max_scores, weight_sums, token_of_row = rows
    num_rows = task.num_tokens * sizes.group
    value_at = sizes.key % slot_size
    end = task.first_position + task.num_tokens
    for row in range(0, num_rows, _TILE):
        last_token = (min(row + _TILE, num_rows) - 1) // sizes.group
        num_positions = min(max_positions, task.first_position + last_token + 1 - first)
        _score(queries, row * sizes.key, chunk, num_positions, slot_size, sizes.key, scores)
        new_max = v.wide_load(max_scores, row, _REGISTERS_FOR_TILE)
        for j in range(num_positions):
            position = first + j
            score = soft_capped(v.wide_load(scores, j * _TILE, _REGISTERS_FOR_TILE), scales.soft_cap)
            if position > task.first_position or position < end - sizes.window:  # Some rows do not see it.
                age = v.wide_load(token_of_row, row, _REGISTERS_FOR_TILE) + (task.first_position - position)
                score = _hide(score, age, sizes.window)
            v.store(scores, j * _TILE, ONE, score)
            new_max = v.maximum(new_max, score)
        rescale = _to_weights(scores, num_positions, new_max, max_scores, weight_sums, row)
        tile_at = row * sizes.value
        _add_values(totals, tile_at, rescale, chunk, value_at, num_positions, slot_size, sizes.value, scores)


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
        source = _first_channel_of(row, sizes.value)
        for channel in range(sizes.value):
            rows.chunk[channel] = rows.totals[source + channel * _TILE]
        weight_sum = rows.weight_sums[row] + sink_weight(scales, task, sizes.group, row, rows.max_scores[row])
        target = index_of_row(task, kv_heads, sizes.group, row) * sizes.value
        for channel in range(0, sizes.value, LANES):
            v.store(out, target + channel, ONE, v.load(rows.chunk, channel, ONE) * (scales.values / weight_sum))
