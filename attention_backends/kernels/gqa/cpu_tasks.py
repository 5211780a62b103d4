"""One task of the CPU's attention. Each pair of a token and a query head is a row.

With few rows, a register's lanes are channels. With many they are rows, so that no sum or maximum crosses lanes.
"""

from typing import Any

import numpy as np

from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.vectors import LANES, ONE, WIDE, Array, Offsets

_CHUNK = 32  # Positions widened to float32 at a time: they stay in L1 for all of a task's rows.
_BLOCKS_AHEAD = 3
_SCORES = tuple(range(0, _CHUNK, WIDE))
_SIXTEEN = tuple(range(0, 16, WIDE))
_RUN = tuple(range(0, 64, WIDE))
_BLOCK = 2 * WIDE  # Rows that go side by side.
_REGISTERS = (0, WIDE)
_TILE = WIDE // 2  # Keys, or channels of the values, for each pass over a block.
_CHANNELS = tuple(range(_TILE))
_TOTALS = tuple(range(0, _TILE * _BLOCK, WIDE))
_LOWEST, _HIDDEN = np.float32(-1e30), np.float32(1e32)

Layout = tuple[int, int, int, int, int, int, int]
Task = tuple[int, int, int, int]  # The key head, the first token, the number of tokens and the first position.
Sizes = tuple[int, int, int]  # Query heads for a key head, and the sizes of a key and a value.
Scales = tuple[float, float, float]  # Of the scores and of the values, and the soft cap.


@v.inlined
def _aligned(count: int) -> Array:
    """Zeros that begin a cache line. numba's own arrays would make each wide load span two."""
    memory = np.zeros(count + 16, np.float32)
    return memory[-np.int64(memory.ctypes.data) % 64 // 4 :]


@v.inlined
def _slot(layout: Layout, table: Array, head: int, index: int) -> int:
    block = table[index] if 0 <= table[index] < layout[0] else 0  # A wild entry is for the guard to report.
    return block * layout[4] + head * layout[5]


@v.inlined
def _widen(cache: Array, layout: Layout, table: Array, head: int, first: int, end: int, chunk: Array) -> None:
    _, _, block_size, row, _, _, slot_stride = layout
    index, offset = divmod(first, block_size)
    at, left, last = 0, min(_CHUNK, end - first), (end - 1) // block_size
    while left:
        here, count = _slot(layout, table, head, index), min(block_size - offset, left)
        ahead = _slot(layout, table, head, min(index + _BLOCKS_AHEAD, last)) - here
        for slot in range(offset, offset + count):
            source, runs = here + slot * slot_stride, row & ~63
            for i in range(0, runs, 64):
                v.prefetch(cache, source + ahead + i, (0, 32))
                v.store(chunk, at + i, ONE, v.wide_load(cache, source + i, _RUN))
            for i in range(runs, row, 16):
                v.store(chunk, at + i, ONE, v.wide_load(cache, source + i, _SIXTEEN))
            at += row
        index, offset, left = index + 1, 0, left - count


@v.inlined
def _capped(scores: Any, soft_cap: float) -> Any:
    return soft_cap - 2.0 * soft_cap / (v.exp(scores * (2.0 / soft_cap)) + 1.0) if soft_cap else scores


@v.inlined
def _head_of(task: Task, heads: int, group: int, row: int) -> int:
    """A row's place in the query and in the output."""
    return ((task[1] + row // group) * heads + task[0]) * group + row % group


@v.inlined
def _eight(step: int) -> Offsets:
    return (0, step, 2 * step, 3 * step, 4 * step, 5 * step, 6 * step, 7 * step)


@v.inlined
def _accumulate(
    total: Array, at: int, keep: float, chunk: Array, first: int, row: int, weights: Array, low: int, high: int,
    registers: Offsets,
) -> None:  # fmt: skip
    """Two sums, since each addition waits for the last."""
    even, odd = v.wide_load(total, at, registers) * keep, v.wide_zeros(ONE, registers)
    for j in range(low, high - 1, 2):
        even += v.wide_load(chunk, first + j * row, registers) * v.wide_splat(weights, j, ONE)
        odd += v.wide_load(chunk, first + (j + 1) * row, registers) * v.wide_splat(weights, j + 1, ONE)
    if (high - low) % 2:
        even += v.wide_load(chunk, first + (high - 1) * row, registers) * v.wide_splat(weights, high - 1, ONE)
    v.store(total, at, registers, even + odd)


@v.serial
def few_rows(
    query: Array, cache: Array, layout: Layout, table: Array, out: Array, task: Task, sizes: Sizes, window: int,
    scales: Scales,
) -> None:  # fmt: skip
    (head, _, tokens, first_position), (scale, v_scale, soft_cap) = task, scales
    (group, key_size, size), heads, width = sizes, layout[1], layout[3]
    rows, value_at = tokens * group, key_size % width  # A key that fills its row begins with the value.
    # A register may reach past a key, where the query is zero, or past a value, where the total is not read.
    chunk, scores = _aligned(_CHUNK * width + WIDE), _aligned(_CHUNK)
    queries, total = _aligned(rows * width), _aligned(rows * width)
    top, mass = np.full(rows, _LOWEST), _aligned(rows * WIDE)
    for row in range(rows):
        for i in range(0, key_size, LANES):
            v.store(queries, row * width + i, ONE, v.load(query, _head_of(task, heads, group, row) * key_size + i, ONE))
    end, keys = first_position + tokens, _eight(width)
    for first in range(max(first_position + 1 - window, 0), end, _CHUNK):
        _widen(cache, layout, table, head, first, end, chunk)
        for token in range(tokens):
            seen = first_position + token + 1 - first
            low, high = max(seen - window, 0), min(seen, _CHUNK)
            for row in range(token * group, (token + 1) * group if low < high else 0):
                for j in range(0, high, LANES):
                    dots = v.wide_zeros(ONE, keys)
                    for i in range(0, key_size, WIDE):
                        dots += v.wide_load(chunk, j * width + i, keys) * v.wide_load(queries, row * width + i, ONE)
                    v.store(scores, j, ONE, _capped(v.fold(dots) * scale, soft_cap))
                for j in range(low):
                    scores[j] = -np.inf
                for j in range(high, _CHUNK):
                    scores[j] = -np.inf
                values = v.wide_load(scores, 0, _SCORES)
                highest = max(top[row], v.largest(values))
                keep = np.exp(top[row] - highest) if highest > top[row] else np.float32(1)
                v.store(scores, 0, ONE, v.exp(values - highest))
                masses, top[row] = v.wide_load(mass, row * WIDE, ONE) * keep, highest
                for j in range(0, _CHUNK, WIDE):
                    masses += v.wide_load(scores, j, ONE)
                v.store(mass, row * WIDE, ONE, masses)
                for i in range(0, size - size % 64, 64):
                    _accumulate(total, row * width + i, keep, chunk, value_at + i, width, scores, low, high, _RUN)
                for i in range(size - size % 64, size, WIDE):
                    _accumulate(total, row * width + i, keep, chunk, value_at + i, width, scores, low, high, ONE)
    for row in range(rows):
        factor = v_scale / v.sums(v.wide_load(mass, row * WIDE, ONE))[0]
        for i in range(0, size, LANES):
            v.store(
                out, _head_of(task, heads, group, row) * size + i, ONE, v.load(total, row * width + i, ONE) * factor
            )


@v.inlined
def _score_block(queries: Array, at: int, chunk: Array, count: int, width: int, key_size: int, scores: Array) -> None:
    keys = _eight(width)[:_TILE]
    for j in range(0, count, _TILE):
        dots = v.wide_zeros(keys, _REGISTERS)
        for i in range(key_size):
            block = v.wide_load(queries, at + i * _BLOCK, _REGISTERS)
            dots += v.spread(v.wide_splat(chunk, j * width + i, keys), block) * block
        v.store(scores, j * _BLOCK, ONE, dots)


@v.inlined
def _accumulate_block(
    total: Array, at: int, keep: Any, chunk: Array, first: int, count: int, width: int, size: int, weights: Array
) -> None:
    for i in range(0, size, _TILE):
        values = v.wide_load(total, at + i * _BLOCK, _TOTALS) * keep
        for j in range(count):
            block = v.wide_load(weights, j * _BLOCK, _REGISTERS)
            values += v.spread(v.wide_splat(chunk, first + j * width + i, _CHANNELS), block) * block
        v.store(total, at + i * _BLOCK, ONE, values)


@v.serial
def many_rows(
    query: Array, cache: Array, layout: Layout, table: Array, out: Array, task: Task, sizes: Sizes, window: int,
    scales: Scales,
) -> None:  # fmt: skip
    (head, _, tokens, first_position), (scale, v_scale, soft_cap) = task, scales
    (group, key_size, size), heads, width = sizes, layout[1], layout[3]
    rows, end = tokens * group, first_position + tokens
    padded = -(-rows // _BLOCK) * _BLOCK
    chunk, scores = _aligned(_CHUNK * width), _aligned(_CHUNK * _BLOCK)
    queries, total = (_aligned(padded * key_size), _aligned(padded * size))  # [block, channel, row]
    top, mass, token_of = np.full(padded, _LOWEST), np.zeros(padded, np.float32), np.zeros(padded, np.float32)
    for row in range(rows):
        token_of[row], at = row // group, (row - row % _BLOCK) * key_size + row % _BLOCK
        for i in range(0, key_size, LANES):
            v.store(chunk, i, ONE, v.load(query, _head_of(task, heads, group, row) * key_size + i, ONE) * scale)
        for i in range(key_size):
            queries[at + i * _BLOCK] = chunk[i]
    for first in range(max(first_position + 1 - window, 0), end, _CHUNK):
        _widen(cache, layout, table, head, first, end, chunk)
        for row in range(0, rows, _BLOCK):
            count = min(_CHUNK, first_position + (min(row + _BLOCK, rows) - 1) // group + 1 - first)
            _score_block(queries, row * key_size, chunk, count, width, key_size, scores)
            before = highest = v.wide_load(top, row, _REGISTERS)
            for j in range(count):
                score = _capped(v.wide_load(scores, j * _BLOCK, _REGISTERS), soft_cap)
                if first + j > first_position or first + j < end - window:
                    age = v.wide_load(token_of, row, _REGISTERS) + (first_position - first - j)
                    score = score - v.maximum(v.maximum(0.0 - age, age - (window - 1)), 0.0) * _HIDDEN
                v.store(scores, j * _BLOCK, ONE, score)
                highest = v.maximum(highest, score)
            keep = v.exp(before - highest)
            masses = v.wide_load(mass, row, _REGISTERS) * keep
            for j in range(count):
                weights = v.exp(v.wide_load(scores, j * _BLOCK, _REGISTERS) - highest)
                v.store(scores, j * _BLOCK, ONE, weights)
                masses += weights
            v.store(top, row, ONE, highest)
            v.store(mass, row, ONE, masses)
            _accumulate_block(total, row * size, keep, chunk, key_size % width, count, width, size, scores)
    for row in range(rows):
        at, factor = (row - row % _BLOCK) * size + row % _BLOCK, v_scale / mass[row]
        for i in range(size):
            chunk[i] = total[at + i * _BLOCK]
        for i in range(0, size, LANES):
            v.store(out, _head_of(task, heads, group, row) * size + i, ONE, v.load(chunk, i, ONE) * factor)
