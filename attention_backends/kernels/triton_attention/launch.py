"""Sizes and launches the attention kernel and the merge. It reads no length from the device."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.triton_attention.arguments import Config, Partials, Scales, cache_of, heads_of
from attention_backends.kernels.triton_attention.attend import attend_kernel
from attention_backends.kernels.triton_attention.merge import merge
from attention_backends.kernels.triton_attention.splits import MAX_SPLITS, RECORD_SIZE
from quant_methods.kernels.tuning.tiles import Tiers, gpu_of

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


def tiles_by_query_len(
    tiers: Tiers[Tile], group: int, max_decode_len: int, max_query_len: int
) -> list[tuple[Tile, range]]:
    """Each launch's tile, and the numbers of new tokens of the requests that it serves.

    Those with at most `max_decode_len` get a launch of their own if their tile differs, since a tile for prefill would
    waste most of its rows on them.
    """
    decode_tile = tiers.at(min(max_decode_len, max_query_len) * group)
    longest_tile = tiers.at(max_query_len * group)
    if decode_tile == longest_tile:
        return [(longest_tile, range(1, max_query_len + 1))]
    return [(decode_tile, range(1, max_decode_len + 1)), (longest_tile, range(max_decode_len + 1, max_query_len + 1))]


def attend(
    query: torch.Tensor,
    cache: torch.Tensor,
    batch: Batch,
    out: torch.Tensor,
    scales: Scales,
    tile: Tile,
    query_lens: range,
    window: int = 0,
    soft_cap: float = 0.0,
    sinks: torch.Tensor | None = None,
    query_rope: torch.Tensor | None = None,
    lse: torch.Tensor | None = None,
) -> None:
    """Over FP8 blocks. `attend_kernel` gives the tensors' shapes."""
    own_arguments = {"cache": cache_of(cache.view(torch.int8)), "scales": scales, "lse_ptr": lse, "sinks_ptr": sinks}
    run(attend_kernel, query, query_rope, cache, batch, out, tile, query_lens, window, soft_cap, **own_arguments)


def run(
    kernel: Any,
    query: torch.Tensor,
    query_rope: torch.Tensor | None,
    blocks: torch.Tensor,
    batch: Batch,
    out: torch.Tensor,
    tile: Tile,
    query_lens: range,
    window: int = 0,
    soft_cap: float = 0.0,
    **own_arguments: Any,
) -> None:
    """Fills `out` for the requests that have so many new tokens. With `query_rope`, the attention is MLA.

    `blocks` has the cache's shape. `own_arguments` are those of the kernel's that belong to its format.
    """
    min_query_len = query_lens[0]
    max_query_len = query_lens[-1]
    num_tokens, num_heads, head_size = query.shape
    _, kv_heads, block_size, _ = blocks.shape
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
    kernel[(kv_heads * (max_tiles + spare_programs),)](
        query=heads_of(query),
        query_rope=None if query_rope is None else heads_of(query_rope),
        out=heads_of(out),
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
        **own_arguments,
    )
    lse = own_arguments.get("lse_ptr")
    merge(partials, batch.query_start_loc, out, lse, max_tiles, min(tile.rows, max_request_rows))
