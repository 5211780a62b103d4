"""Takes a task of `cpu_few_rows` through an FP8 cache, where `is_staged` says that this way is the quicker.

A chunk is first staged as FP16, which the products widen as they load it. The next chunk is prefetched in the order of
its addresses and at an even pace: half while this one is staged, and half while it is scored.
"""

from typing import Any

import numpy as np
from numba.extending import overload

from attention_backends.kernels.gqa import cpu_few_rows as few
from attention_backends.kernels.gqa.cpu_few_rows import BOTH_ROWS, REGISTERS_FOR_CHUNK, SPAN, Rows
from attention_backends.kernels.gqa.cpu_task import CHUNK, Layout, Scales, Sizes, Task, eight_offsets
from quant_methods.kernels.simd import runs
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.instructions import RUN, is_staged
from quant_methods.kernels.simd.vectors import Array, Offsets


@v.inlined
def _two_from(starts: Array, j: int) -> Offsets:
    return v.element(starts, j), v.element(starts, j + 1)


@v.inlined
def _stage(rows: Rows, cache: Array, first: int, staged: Array) -> None:
    """The chunk that begins at `first` in `rows.starts`."""
    four_slots = eight_offsets(rows.slot_size)[:4]
    for j in range(0, CHUNK, 4):
        sources = few.four_from(rows.starts, first + j)
        later = _two_from(rows.starts, first + CHUNK + j // 2)
        for channel in range(0, rows.slot_size, RUN):
            runs.prefetch(cache, channel, later)
            runs.stage(cache, channel, sources, staged, j * rows.slot_size + channel, four_slots)


@v.inlined
def _score(rows: Rows, row: int, cache: Array, first: int, staged: Array, key_size: int) -> None:
    """scores[r, j] = query (row + r) . key j, in the cache's unit."""
    two_queries = (row * rows.row_size, (row + 1) * rows.row_size)
    four_slots = eight_offsets(rows.slot_size)[:4]
    for j in range(0, CHUNK, 4):
        later = _two_from(rows.starts, first + CHUNK + (CHUNK + j) // 2)
        products = v.wide_zeros(two_queries, four_slots)
        for channel in range(0, key_size, RUN):
            runs.prefetch(cache, 2 * channel, later)  # A slot is about twice as long as its key.
            queries = runs.load(rows.queries, channel, two_queries)
            keys = runs.load(staged, j * rows.slot_size + channel, four_slots)
            products = runs.add_products(products, queries, keys)
        v.store(rows.scores, j, BOTH_ROWS, v.split(v.fold(products)))


@v.uncounted
def _add_staged(
    rows: Rows, cache: Array, layout: Layout, block_ids: Array, task: Task, sizes: Sizes, scales: Scales
) -> None:
    if not few.is_decode_in_whole_runs(task, sizes):
        few.add_in_chunks(rows, cache, layout, block_ids, task, sizes, scales)
        return
    end = task.first_position + 1
    oldest = max(end - sizes.window, 0)
    staged = rows.chunk.view(np.int16)
    few.order_queries(rows, sizes.group, cache)
    few.advance(rows.starts, layout, block_ids, task.kv_head, oldest, end)
    for span_at in range(oldest, end, SPAN):
        few.advance(rows.starts, layout, block_ids, task.kv_head, span_at + SPAN, end)
        for first in range(0, min(end - span_at, SPAN), CHUNK):
            high = min(end - span_at - first, CHUNK)
            _stage(rows, cache, first, staged)
            for row in range(0, sizes.group, 2):
                _score(rows, row, cache, first, staged, sizes.key)
                few.add_values(rows, row, cache, staged, rows.chunk_starts, REGISTERS_FOR_CHUNK, 0, high, sizes, scales)


def add_context(*arguments: Any) -> None:
    """As `cpu_few_rows.add_context`, by whichever way suits the cache. Only that way is compiled."""
    raise TypeError("Only a kernel can call this.")


@overload(add_context)
def _choose(*arguments: Any) -> Any:
    _, cache_type, *_ = arguments
    way = _add_staged if is_staged(cache_type.dtype) else few.add_context

    def implementation(*arguments: Any) -> Any:
        way(*arguments)

    return implementation
