"""Finds a request's slots in the packed cache on the CPU, and widens them to float32."""

from typing import Any, NamedTuple

import numpy as np

from attention_backends.kernels.gqa.cpu_task import Layout, head_start
from attention_backends.kernels.int4.cpu_write import SlotShape
from attention_backends.kernels.int4.layout import SLOTS_PER_FP16_ROW
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.vectors import LANES, ONE, WIDE, Array

# A code is moved to the top of its lane's 32 bits or of its byte, which brings its sign along. It then counts so much.
_LOW_UNIT = np.float32(2.0**-28)
_HIGH_UNIT = np.float32(2.0**-4)


class Packed(NamedTuple):
    """One request's part of the packed cache, under one key head. The arrays are all the same memory."""

    fp8: Array
    nibbles: Array
    fp16: Array
    words: Array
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
def locate(cache: Packed, slot: int) -> tuple[int, int]:
    """Where the codes of one of the request's slots begin, in bytes, and where its scales do, in halves."""
    block_index, place = divmod(slot, cache.layout.block_size)
    head_at = head_start(cache.layout, cache.block_ids, cache.kv_head, block_index)
    scales_at = (head_at + cache.layout.block_size * cache.shape.code_bytes) // 2
    return head_at + place * cache.shape.code_bytes, scales_at + 2 * place


@v.inlined
def read_first_tokens(cache: Packed, row_size: int, num_tokens: int, chunk: Array) -> None:
    for token in range(num_tokens):
        codes_at, _ = locate(cache, token * SLOTS_PER_FP16_ROW)
        for i in range(0, row_size, WIDE):
            v.store(chunk, token * row_size + i, ONE, v.wide_load(cache.fp16, codes_at // 2 + i, ONE))


@v.uncounted
def read_packed(cache: Packed, row_size: int, first_slot: int, num_slots: int, chunk: Array, scales: Array) -> None:
    """Widens slots of one block into `chunk`, with `scales` for scratch. It reads the scales of four at a time."""
    shape = cache.shape
    codes_at, scales_at = locate(cache, first_slot)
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
