"""The 4-bit cache on the CPU. Each function is as the reference's."""

import math

import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.gqa.cpu import memory_and_layout
from attention_backends.kernels.gqa.cpu_task import Fields
from attention_backends.kernels.int4 import cpu_attend, cpu_write
from attention_backends.kernels.int4.layout import Caches, RowShape
from quant_methods.kernels.simd.launches import launch, scratch


def supports(shape: RowShape) -> bool:
    is_power_of_two = shape.head_size.bit_count() == 1
    return is_power_of_two and shape.head_size >= 64 and shape.rope_size in range(0, shape.head_size, 16)


def _slot_shape(shape: RowShape) -> Fields:
    return shape.head_size, shape.rope_size, shape.nibble_bytes, shape.code_bytes


def write_recent(caches: Caches, first: torch.Tensor, second: torch.Tensor, slots: torch.Tensor) -> None:
    launch(
        cpu_write.write_recent,
        *memory_and_layout(caches.recent),
        first.contiguous(),
        second.contiguous(),
        _slot_shape(caches.shape),
        slots[: len(first)],
    )


def pack(caches: Caches, recent_batch: Batch, slots: torch.Tensor) -> None:
    launch(
        cpu_write.pack,
        *memory_and_layout(caches.packed),
        *memory_and_layout(caches.recent),
        _slot_shape(caches.shape),
        recent_batch.query_start_loc,
        recent_batch.seq_lens,
        recent_batch.block_table.contiguous(),
        recent_batch.block_table.shape[1],
        slots,
    )


def attend(
    query: torch.Tensor,
    query_rope: torch.Tensor | None,
    caches: Caches,
    batch: Batch,
    recent_table: torch.Tensor,
    out: torch.Tensor,
    scale: float,
) -> None:
    shape, packed, recent = caches
    num_heads = query.shape[1]
    if query_rope is not None:
        query = torch.cat([query.float(), query_rope.float()], -1)
        launch(cpu_write.rotate, query, query, shape.head_size, shape.size)
        # A task takes one key head. The cache poses as several, so that even one request's heads fill the cores.
        kv_heads = math.gcd(num_heads, torch.get_num_threads())
        packed = packed.expand(-1, kv_heads, -1, -1)
        recent = recent.expand(-1, kv_heads, -1, -1)

    rotated_out = scratch("rotated attention", *out.shape)
    launch(
        cpu_attend.attend,
        query.contiguous(),
        *memory_and_layout(packed),
        *memory_and_layout(recent),
        _slot_shape(shape),
        batch.query_start_loc,
        batch.seq_lens,
        batch.block_table.contiguous(),
        batch.block_table.shape[1],
        recent_table.contiguous(),
        recent_table.shape[1],
        rotated_out,
        num_heads // packed.shape[1],
        scale,
        torch.get_num_threads(),
    )
    launch(cpu_write.rotate, rotated_out, out, shape.head_size, shape.head_size)
