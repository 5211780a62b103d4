"""Paged attention with a running softmax. A task is a few tokens of one request under one key head."""

import numba
import numpy as np
import torch

from attention_backends.kernels.gqa.reference import Batch
from quant_methods.kernels import vectors as v
from quant_methods.kernels.vectors import LANES, ONE, Array, Offsets

_CHUNK = 32  # Positions widened to float32 at a time: they stay in L1 for all of a task's queries.
_TASK_TOKENS = 32
_FOUR = tuple(range(0, _CHUNK, LANES))
_EIGHT = tuple(range(0, 8 * LANES, LANES))

Layout = tuple[int, int, int, int, int, int, int]


def _pages(cache: torch.Tensor) -> tuple[Array, Layout]:
    """The memory that the cache spans; its pages, heads, block size and row length; and its first three strides."""
    (pages, heads, block_size, row), (page_stride, head_stride, slot_stride, _) = cache.shape, cache.stride()
    span = (pages - 1) * page_stride + (heads - 1) * head_stride + (block_size - 1) * slot_stride + row
    layout = (pages, heads, block_size, row, page_stride, head_stride, slot_stride)
    return v.flat(cache.as_strided((span,), (1,))), layout


@v.threaded
def _write(
    cache: Array, layout: Layout, key: Array, value: Array, size: int, slots: Array, scales: tuple[float, float]
) -> None:
    pages, heads, block_size, row, page_stride, head_stride, slot_stride = layout
    for token in numba.prange(len(slots)):
        page, offset = divmod(slots[token], block_size)
        if 0 <= page < pages:
            for head in range(heads):
                source = token * heads + head
                at = page * page_stride + head * head_stride + offset * slot_stride
                for i in range(0, size, LANES):
                    v.store(cache, at + i, ONE, v.load(key, source * size + i, ONE) / scales[0])
                for i in range(0, row - size, LANES):
                    v.store(cache, at + size + i, ONE, v.load(value, source * (row - size) + i, ONE) / scales[1])


def write(
    cache: torch.Tensor, key: torch.Tensor, value: torch.Tensor, slots: torch.Tensor, k_scale: float, v_scale: float
) -> None:
    """The two parts of a row may differ in size, as MLA's do."""
    parts = v.flat(key.contiguous()), v.flat(value.contiguous())
    _write(*_pages(cache), *parts, key.shape[-1], v.flat(slots), (k_scale, v_scale))


@v.inlined
def _widen(cache: Array, layout: Layout, table: Array, head: int, first: int, count: int, chunk: Array) -> None:
    pages, _, block_size, row, page_stride, head_stride, slot_stride = layout
    index, offset = divmod(first, block_size)
    for j in range(count):
        page = table[index] if 0 <= table[index] < pages else 0  # A wild entry is for the guard to report.
        at = page * page_stride + head * head_stride + offset * slot_stride
        for i in range(0, row, 2 * LANES):
            v.prefetch(cache, at + i + 8 * slot_stride, ONE)
            v.store(chunk, row * j + i, ONE, v.load(cache, at + i, _FOUR[:2]))
        index, offset = (index + 1, 0) if offset + 1 == block_size else (index, offset + 1)


@v.inlined
def _score(
    query: Array, at: int, chunk: Array, row: int, size: int, scale: float, soft_cap: float, scores: Array
) -> None:
    keys = (0, row, 2 * row, 3 * row, 4 * row, 5 * row, 6 * row, 7 * row)
    for j in range(0, _CHUNK, LANES):
        dots = v.zeros(ONE, keys)
        for i in range(0, size, LANES):
            dots += v.load(chunk, j * row + i, keys) * v.load(query, at + i, ONE)
        score = v.fold(dots) * scale
        if soft_cap:
            score = soft_cap - 2.0 * soft_cap / (v.exp(score * (2.0 / soft_cap)) + 1.0)
        v.store(scores, j, ONE, score)


@v.inlined
def _accumulate(
    total: Array, at: int, keep: float, chunk: Array, first: int, row: int, weights: Array, low: int, high: int,
    registers: Offsets,
) -> None:  # fmt: skip
    values = v.load(total, at, registers) * keep
    for j in range(low, high):
        values += v.load(chunk, first + j * row, registers) * v.splat(weights, j, ONE)
    v.store(total, at, registers, values)


@v.serial
def _task(
    query: Array,
    cache: Array,
    layout: Layout,
    table: Array,
    out: Array,
    task: tuple[int, int, int, int],
    sizes: tuple[int, int, int],
    window: int,
    scales: tuple[float, float, float],
) -> None:
    (head, first_token, tokens, first_position), (scale, v_scale, soft_cap) = task, scales
    (group, key_size, size), heads, width = sizes, layout[1], layout[3]
    rows, value_at = tokens * group, key_size % width  # A key that fills its row begins with the value.
    chunk, scores = np.zeros(_CHUNK * width, np.float32), np.empty(_CHUNK, np.float32)
    total, mass = np.zeros(rows * size, np.float32), np.zeros(rows, np.float32)
    top = np.full(rows, -1e30, np.float32)
    end = first_position + tokens
    for first in range(max(first_position + 1 - window, 0), end, _CHUNK):
        _widen(cache, layout, table, head, first, min(_CHUNK, end - first), chunk)
        for token in range(tokens):
            seen = first_position + token + 1 - first
            low, high = max(seen - window, 0), min(seen, _CHUNK)
            for member in range(group if low < high else 0):
                row = token * group + member
                at = (((first_token + token) * heads + head) * group + member) * key_size
                _score(query, at, chunk, width, key_size, scale, soft_cap, scores)
                for j in range(low):
                    scores[j] = -np.inf
                for j in range(high, _CHUNK):
                    scores[j] = -np.inf
                values = v.load(scores, 0, _FOUR)
                highest = max(top[row], v.largest(values))
                keep = np.exp(top[row] - highest) if highest > top[row] else np.float32(1)
                v.store(scores, 0, ONE, v.exp(values - highest))
                a, b, c, d = v.sums(v.load(scores, 0, _FOUR))
                top[row], mass[row] = highest, mass[row] * keep + (a + b + c + d)
                wide = size - size % (8 * LANES)
                for i in range(0, wide, 8 * LANES):
                    _accumulate(total, row * size + i, keep, chunk, value_at + i, width, scores, low, high, _EIGHT)
                for i in range(wide, size, LANES):
                    _accumulate(total, row * size + i, keep, chunk, value_at + i, width, scores, low, high, ONE)
    for row in range(rows):
        at = (((first_token + row // group) * heads + head) * group + row % group) * size
        for i in range(0, size, LANES):
            v.store(out, at + i, ONE, v.load(total, row * size + i, ONE) * (v_scale / mass[row]))


@v.serial
def _tiles(starts: Array, lengths: Array) -> Array:
    """A row for each run of tokens: its request, first token, number of tokens and first position."""
    tiles, count = np.empty((len(lengths) + starts[len(lengths)] // _TASK_TOKENS, 4), np.int64), 0
    for request in range(len(lengths)):
        end = starts[request + 1]
        for token in range(starts[request], end, _TASK_TOKENS):
            tiles[count, 0], tiles[count, 1] = request, token
            tiles[count, 2], tiles[count, 3] = min(_TASK_TOKENS, end - token), lengths[request] - (end - token)
            count += 1
    return tiles[:count]


@v.threaded
def _attend(
    query: Array,
    cache: Array,
    layout: Layout,
    tiles: Array,
    block_table: Array,
    out: Array,
    sizes: tuple[int, int, int],
    window: int,
    scales: tuple[float, float, float],
    threads: int,
) -> None:
    counter = v.new_counter()
    for _ in numba.prange(threads):
        for index in v.claimed(counter, len(tiles) * layout[1]):
            tile = tiles[index // layout[1]]
            task = (index % layout[1], tile[1], tile[2], tile[3])
            _task(query, cache, layout, block_table[tile[0]], out, task, sizes, window, scales)


def attend(
    query: torch.Tensor,
    cache: torch.Tensor,
    batch: Batch,
    out: torch.Tensor,
    scale: float,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    window: int = 0,
    soft_cap: float = 0.0,
) -> None:
    _attend(
        v.flat(query.float().contiguous()),
        *_pages(cache),
        _tiles(batch.query_start_loc.numpy(), batch.seq_lens.numpy()),
        batch.block_table.numpy(),
        v.flat(out),
        (query.shape[1] // cache.shape[1], query.shape[2], out.shape[2]),
        window or 1 << 40,
        (scale * k_scale, v_scale, soft_cap),
        torch.get_num_threads(),
    )
