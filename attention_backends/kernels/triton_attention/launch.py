"""Sizes and launches the attention kernel and the merge. It reads no length from the device."""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.triton_attention.arguments import Config, Partials, Scales, cache_of, heads_of
from attention_backends.kernels.triton_attention.attend import attend_kernel
from attention_backends.kernels.triton_attention.merge import merge
from attention_backends.kernels.triton_attention.splits import MAX_SPLITS, RECORD_SIZE
from quant_methods.kernels.tuning.tiles import gpu_of

_REGISTERS = 65536  # Of a multiprocessor.
_WARP_SIZE = 32
_LEAST_MAX_REQUESTS = 1024  # Every batch up to this size shares one build.


class Tile(NamedTuple):
    """One entry of a tuning table."""

    rows: int  # That share a read of the cache.
    positions: int  # That one step of the loop reads.
    warps: int
    stages: int
    resident: int  # Programs to aim for on each multiprocessor.


@functools.cache
def _config(
    block_size: int,
    kv_heads: int,
    group: int,
    head_size: int,
    rope_size: int,
    window: int,
    soft_cap: float,
    max_requests: int,
    tile: Tile,
) -> Config:
    transposed = tile.rows < 64 or rope_size > 0
    plain = Config(
        BLOCK_SIZE=block_size,
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_SIZE=head_size,
        ROPE_SIZE=rope_size,
        WINDOW=window,
        SOFT_CAP=soft_cap,
        MAX_REQUESTS=triton.next_power_of_2(max_requests),
        ROWS=tile.rows,
        POSITIONS=tile.positions,
        WARPS=tile.warps,
        PART_SIZE=64 if head_size <= 64 else 128,
        TRANSPOSED=transposed,
        ROW_AXIS=1 if transposed else 0,
        POSITION_AXIS=0 if transposed else 1,
    )
    return Config._make(map(tl.constexpr, plain))


def _register_limit(tile: Tile) -> int:
    """For each thread. Left to guess, the assembler spills a little to make room for a program that never comes."""
    threads = _WARP_SIZE * tile.warps * tile.resident
    return min(255, _REGISTERS // threads // 8 * 8)


def _empty_partials(query: torch.Tensor, kv_heads: int, spare_programs: int, tile: Tile) -> Partials:
    """With room for the most that `find_split` can make."""
    max_partials = 2 * spare_programs
    return Partials(
        out_ptr=query.new_empty(max_partials, kv_heads, tile.rows, query.shape[2], dtype=torch.float32),
        log_sums_ptr=query.new_empty(max_partials, kv_heads, tile.rows, dtype=torch.float32),
        records_ptr=query.new_empty(1 + spare_programs, RECORD_SIZE.value, dtype=torch.int32),
    )


def attend(
    query: torch.Tensor,
    cache: torch.Tensor,
    batch: Batch,
    out: torch.Tensor,
    scales: Scales,
    tile: Tile,
    *,
    min_query_len: int,
    max_query_len: int,
    window: int = 0,
    soft_cap: float = 0.0,
    sinks: torch.Tensor | None = None,
    query_rope: torch.Tensor | None = None,
    lse: torch.Tensor | None = None,
) -> None:
    """Fills `out` and `lse` for the requests that have from `min_query_len` to `max_query_len` new tokens.

    `attend_kernel` gives the tensors' shapes. With `query_rope`, the attention is MLA.
    """
    num_tokens, num_heads, head_size = query.shape
    _, kv_heads, block_size, _ = cache.shape
    num_requests = len(batch.seq_lens)
    group = num_heads // kv_heads
    rope_size = 0 if query_rope is None else query_rope.shape[2]
    max_requests = max(_LEAST_MAX_REQUESTS, num_requests)

    # Both the longest query and the number of tokens bound the tiles under one key head.
    max_served = min(num_requests, num_tokens // min_query_len)
    max_request_rows = max_query_len * group
    max_tiles = min(
        max_served * math.ceil(max_request_rows / tile.rows),
        max_served + num_tokens * group // tile.rows,
    )
    wanted_programs = math.ceil(tile.resident * gpu_of(query.device).multiprocessors / kv_heads)
    # Even where the tiles alone fill the GPU, a long request among short ones must still be split.
    spare_programs = max(wanted_programs - max_tiles, wanted_programs // 2, 1)
    assert spare_programs <= MAX_SPLITS.value, "One tile may take all the spare programs."

    partials = _empty_partials(query, kv_heads, spare_programs, tile)
    attend_kernel[(kv_heads * (max_tiles + spare_programs),)](
        query=heads_of(query),
        query_rope=None if query_rope is None else heads_of(query_rope),
        cache=cache_of(cache.view(torch.int8)),
        scales=scales,
        out=heads_of(out),
        lse_ptr=lse,
        sinks_ptr=sinks,
        partials=partials,
        config=_config(block_size, kv_heads, group, head_size, rope_size, window, soft_cap, max_requests, tile),
        query_start_loc_ptr=batch.query_start_loc,
        seq_lens_ptr=batch.seq_lens,
        block_table_ptr=batch.block_table,
        block_table_stride=batch.block_table.stride(0),
        num_requests=num_requests,
        min_query_len=min_query_len,
        max_query_len=max_query_len,
        spare_programs=spare_programs,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=_register_limit(tile),
    )
    merge(partials, batch.query_start_loc, out, lse, max_tiles, min(tile.rows, max_request_rows))
