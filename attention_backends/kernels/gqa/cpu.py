"""Grouped-query attention and its cache write on the CPU. The cache may be FP8, or have 16 or 32 bits."""

import numba
import numpy as np
import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.gqa import cpu_few_rows as few
from attention_backends.kernels.gqa import cpu_many_rows as many
from attention_backends.kernels.gqa import cpu_staged as staged
from attention_backends.kernels.gqa.cpu_task import (
    NO_WINDOW,
    Fields,
    Layout,
    Scales,
    Sizes,
    cut_into_runs,
    task_and_request,
)
from quant_methods.kernels.simd import threads
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.launches import launch
from quant_methods.kernels.simd.vectors import LANES, ONE, WIDE, Array

_NO_SINKS = np.empty(0, np.float32)


def memory_and_layout(cache: torch.Tensor) -> tuple[torch.Tensor, Fields]:
    """All the memory that the cache spans, as a flat tensor, and the fields of its `Layout`."""
    num_blocks, kv_heads, block_size, slot_size = cache.shape
    block_stride, head_stride, slot_stride, _ = cache.stride()
    last_slot = (num_blocks - 1) * block_stride + (kv_heads - 1) * head_stride + (block_size - 1) * slot_stride
    memory = cache.as_strided((last_slot + slot_size,), (1,))
    return memory, (num_blocks, kv_heads, block_size, slot_size, block_stride, head_stride, slot_stride)


@v.inlined
def _write_token(
    cache: Array,
    layout: Layout,
    key: Array,
    value: Array,
    key_size: int,
    token: int,
    slot_id: int,
    k_scale: float,
    v_scale: float,
) -> None:
    value_size = layout.slot_size - key_size
    block_id, slot = divmod(slot_id, layout.block_size)
    if 0 <= block_id < layout.num_blocks:
        for head in range(layout.kv_heads):
            source = token * layout.kv_heads + head
            target = block_id * layout.block_stride + head * layout.head_stride + slot * layout.slot_stride
            for i in range(0, key_size, LANES):
                v.store(cache, target + i, ONE, v.load(key, source * key_size + i, ONE) / k_scale)
            for i in range(0, value_size, LANES):
                v.store(cache, target + key_size + i, ONE, v.load(value, source * value_size + i, ONE) / v_scale)


@v.threaded
def _write(
    cache: Array,
    layout_fields: Fields,
    key: Array,
    value: Array,
    key_size: int,
    slots: Array,
    k_scale: float,
    v_scale: float,
) -> None:
    """A token's slot = key / k_scale, and then value / v_scale. A slot outside the cache is skipped.

    key    [tokens, key heads, key size]
    value  [tokens, key heads, slot size - key size]
    slots  [tokens]
    """
    layout = Layout(*layout_fields)
    if len(key) < threads.MANY_ELEMENTS:
        for token in range(len(slots)):
            _write_token(cache, layout, key, value, key_size, np.int64(token), slots[token], k_scale, v_scale)
    else:
        for token in numba.prange(len(slots)):
            _write_token(cache, layout, key, value, key_size, np.int64(token), slots[token], k_scale, v_scale)


def write(
    cache: torch.Tensor, key: torch.Tensor, value: torch.Tensor, slots: torch.Tensor, k_scale: float, v_scale: float
) -> None:
    """As the reference. MLA passes its latent and its shorter rotary part."""
    memory, layout = memory_and_layout(cache)
    launch(_write, memory, layout, key.contiguous(), value.contiguous(), key.shape[-1], slots, k_scale, v_scale)


@v.threaded
def _attend(
    query: Array,
    cache: Array,
    layout_fields: Fields,
    query_start_loc: Array,
    seq_lens: Array,
    block_table: Array,
    table_width: int,
    out: Array,
    size_fields: Fields,
    scale_fields: Fields,
    sinks: Array,
    num_threads: int,
) -> None:
    """out = softmax(scales.scores * query . key) . value * scales.values, causally.

    query        [tokens, heads, key size]
    out          [tokens, heads, value size]
    block_table  [requests, table_width]
    """
    layout = Layout(*layout_fields)
    sizes = Sizes(*size_fields)
    counters = threads.new_counters(num_threads)
    runs = cut_into_runs(query_start_loc, seq_lens)
    score_scale, value_scale, soft_cap = scale_fields
    for thread in numba.prange(num_threads):
        scales = Scales(score_scale, value_scale, soft_cap, sinks)  # numba cannot pass an array to its threads in one.
        for task_id in threads.claimed(counters, thread, len(runs) * layout.kv_heads):
            task, request = task_and_request(runs, task_id, layout.kv_heads)
            block_ids = block_table[request * table_width :]
            if task.num_tokens * sizes.group < WIDE:
                few_rows = few.start(query, layout, task, sizes)
                staged.add_context(few_rows, cache, layout, block_ids, task, sizes, scales)
                few.finish(few_rows, out, layout.kv_heads, task, sizes, scales)
            else:
                many_rows = many.start(query, layout, task, sizes, scales)
                many.add_context(many_rows, cache, layout, block_ids, task, sizes, scales)
                many.finish(many_rows, out, layout.kv_heads, task, sizes, scales)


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
    sinks: torch.Tensor | None = None,
) -> None:
    """As the reference. A value may be shorter than a key, as MLA's is."""
    memory, layout = memory_and_layout(cache)
    _, num_heads, key_size = query.shape
    group = num_heads // cache.shape[1]
    value_size = out.shape[2]
    sizes = (group, key_size, value_size, window or NO_WINDOW)
    scales = (scale * k_scale, v_scale, soft_cap)
    launch(
        _attend,
        query.contiguous(),
        memory,
        layout,
        batch.query_start_loc,
        batch.seq_lens,
        batch.block_table.contiguous(),
        batch.block_table.shape[1],
        out,
        sizes,
        scales,
        _NO_SINKS if sinks is None else sinks.float(),
        torch.get_num_threads(),
    )
