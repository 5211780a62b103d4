"""Paged attention with a running softmax. A task is a few tokens of one request under one key head."""

import numba
import numpy as np
import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.gqa.cpu_tasks import Layout, few_rows, many_rows
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.launches import launch
from quant_methods.kernels.simd.vectors import LANES, ONE, WIDE, Array

_TASK_TOKENS = 32


def _blocks(cache: torch.Tensor) -> tuple[torch.Tensor, Layout]:
    """The memory that the cache spans; its blocks, heads, block size and row length; and its first three strides."""
    (blocks, heads, block_size, row), (block_stride, head_stride, slot_stride, _) = cache.shape, cache.stride()
    span = (blocks - 1) * block_stride + (heads - 1) * head_stride + (block_size - 1) * slot_stride + row
    layout = (blocks, heads, block_size, row, block_stride, head_stride, slot_stride)
    return cache.as_strided((span,), (1,)), layout


@v.threaded
def _write(
    cache: Array, layout: Layout, key: Array, value: Array, size: int, slots: Array, scales: tuple[float, float]
) -> None:
    blocks, heads, block_size, row, block_stride, head_stride, slot_stride = layout
    for token in numba.prange(len(slots)):
        block, offset = divmod(slots[token], block_size)
        if 0 <= block < blocks:
            for head in range(heads):
                source = token * heads + head
                at = block * block_stride + head * head_stride + offset * slot_stride
                for i in range(0, size, LANES):
                    v.store(cache, at + i, ONE, v.load(key, source * size + i, ONE) / scales[0])
                for i in range(0, row - size, LANES):
                    v.store(cache, at + size + i, ONE, v.load(value, source * (row - size) + i, ONE) / scales[1])


def write(
    cache: torch.Tensor, key: torch.Tensor, value: torch.Tensor, slots: torch.Tensor, k_scale: float, v_scale: float
) -> None:
    """The two parts of a row may differ in size, as MLA's do."""
    launch(_write, *_blocks(cache), key.contiguous(), value.contiguous(), key.shape[-1], slots, (k_scale, v_scale))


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
    starts: Array,
    lengths: Array,
    block_table: Array,
    table_width: int,
    out: Array,
    sizes: tuple[int, int, int],
    window: int,
    scales: tuple[float, float, float],
    threads: int,
) -> None:
    counter, tiles = v.new_counter(), _tiles(starts, lengths)
    for _ in numba.prange(threads):
        for index in v.claimed(counter, len(tiles) * layout[1]):
            tile = tiles[index // layout[1]]
            task, table = (index % layout[1], tile[1], tile[2], tile[3]), block_table[tile[0] * table_width :]
            if tile[2] * sizes[0] < WIDE:
                few_rows(query, cache, layout, table, out, task, sizes, window, scales)
            else:
                many_rows(query, cache, layout, table, out, task, sizes, window, scales)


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
    launch(
        _attend,
        query.contiguous(),
        *_blocks(cache),
        batch.query_start_loc,
        batch.seq_lens,
        batch.block_table.contiguous(),
        batch.block_table.shape[1],
        out,
        (query.shape[1] // cache.shape[1], query.shape[2], out.shape[2]),
        window or 1 << 40,
        (scale * k_scale, v_scale, soft_cap),
        torch.get_num_threads(),
    )
