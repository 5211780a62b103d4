"""Attention over FP8 blocks with a 16-bit query, for both GQA and MLA."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attention_backends.kernels import products
from attention_backends.kernels.batch import Batch
from attention_backends.kernels.fp8 import fp16_unit
from attention_backends.kernels.pieces import LOG2_E, LOWEST, SPLIT_FIELDS, find_piece, merge, natural, row_of
from quant_methods.kernels.tuning.tiles import gpu_of

_REGISTERS = 65536  # Of a multiprocessor.


class Tile(NamedTuple):
    rows: int  # Queries that share a read of the cache: heads, times new tokens.
    positions: int
    warps: int
    stages: int
    resident: int  # Programs to aim for on each multiprocessor.


@triton.jit
def _logits(scores: tl.tensor, factor: tl.tensor, SOFT_CAP: tl.constexpr) -> tl.tensor:
    """In base two."""
    if SOFT_CAP > 0:
        return (2 * tl.sigmoid(scores * (factor * (2 / SOFT_CAP))) - 1) * (SOFT_CAP * LOG2_E)
    else:
        return scores * (factor * LOG2_E)


@triton.jit
def _blocks(block_table: tl.tensor, position: tl.tensor, end: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(block_table + position.to(tl.uint32) // BLOCK_SIZE, mask=position < end, other=0)


@triton.jit(
    do_not_specialize=["requests", "fewest", "most", "spare", "table_stride"],
    do_not_specialize_on_alignment=["query_start_loc", "seq_lens", "block_table"],
)
def attend_kernel(
    query: tl.tensor,
    query_rope: tl.tensor,
    cache: tl.tensor,
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    block_table: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    partials: tl.tensor,
    logsums: tl.tensor,
    splits: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    requests: tl.tensor,
    fewest: tl.tensor,
    most: tl.tensor,
    spare: tl.tensor,
    table_stride: tl.tensor,
    query_strides: tl.tuple,
    rope_strides: tl.tuple,
    cache_strides: tl.tuple,
    out_strides: tl.tuple,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROPE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    REQUESTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    POSITIONS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    request, first_row, piece, pieces, place = find_piece(
        query_start_loc, seq_lens, splits, requests, fewest, most, spare, KV_HEADS, GROUP, WINDOW, REQUESTS, ROWS
    )
    if pieces == 0:
        return
    FEW: tl.constexpr = ROWS < 64 or ROPE > 0
    ALONG: tl.constexpr = 0 if FEW else 1  # The axis of positions and of channels. Rows take the other.

    token = tl.load(query_start_loc + request)
    fed = tl.load(query_start_loc + request + 1) - token
    cached = tl.load(seq_lens + request) - fed
    oldest = tl.maximum(cached + first_row // GROUP + 1 - WINDOW, 0) if WINDOW else 0
    begin, end = oldest // POSITIONS * POSITIONS, cached + tl.minimum(tl.cdiv(first_row + ROWS, GROUP), fed)
    stride = tl.cdiv(tl.maximum(end - begin, 0), pieces * POSITIONS) * POSITIONS
    begin += piece * stride
    end = tl.minimum(begin + stride, end)

    row, channel = first_row + tl.arange(0, ROWS).expand_dims(ALONG), tl.arange(0, WIDTH).expand_dims(1 - ALONG)
    asked, head = row < fed * GROUP, tl.program_id(0) % KV_HEADS
    query = row_of(query, query_strides, token, head, row, GROUP) + channel
    wide: tl.tuple = ()
    queries: tl.tuple = ()
    totals: tl.tuple = ()
    largest = 0.0
    for at in tl.static_range(0, SIZE, WIDTH):  # WIDTH channels at a time, which is what the registers hold.
        wide += (tl.load(query + at, mask=asked & (channel < SIZE - at), other=0),)
        totals += (tl.zeros(query.shape, tl.float32),)
    if ROPE:
        query_rope = row_of(query_rope, rope_strides, token, head, row, GROUP) + tl.arange(0, ROPE)[:, None]
        wide += (tl.load(query_rope, mask=asked, other=0),)
    for part in tl.static_range(len(wide)):
        largest = tl.maximum(largest, tl.max(tl.abs(wide[part].to(tl.float32))))
    unit = fp16_unit(largest)
    for part in tl.static_range(len(wide)):
        queries += (products.as_query((wide[part] * (1 / unit)).to(tl.float16), FEW),)
    factor = unit * (scale * tl.load(k_scale))

    cache += head.to(tl.int64) * cache_strides[1]
    block_table += request.to(tl.int64) * table_stride
    lane = tl.arange(0, POSITIONS)
    block = _blocks(block_table, begin + lane, end, BLOCK_SIZE)  # A step ahead, so that no read waits for its address.
    top = tl.full(row.shape, LOWEST, tl.float32)
    # With FEW, positions lie in several warps, so their sum waits for the end.
    mass = tl.zeros([POSITIONS, ROWS] if FEW else row.shape, tl.float32)
    # Hoisted out of the loop, the addresses of the operands in shared memory would fill the registers.
    for start in tl.range(begin, end, POSITIONS, disable_licm=True):
        position = start + lane
        live = position < end
        if WINDOW:
            live &= position >= oldest
        slot = cache + block.to(tl.int64) * cache_strides[0] + position.to(tl.uint32) % BLOCK_SIZE * cache_strides[2]
        block = _blocks(block_table, position + POSITIONS, end, BLOCK_SIZE)
        scores = tl.zeros([POSITIONS, ROWS] if FEW else [ROWS, POSITIONS], tl.float32)
        values: tl.tuple = ()
        for part in tl.static_range(len(totals)):
            keys = products.read(slot + part * WIDTH, live, SIZE - part * WIDTH, WIDTH)
            scores = products.add_scores(scores, queries[part], keys, FEW)
            values += (keys if ROPE else products.read(slot + SIZE + part * WIDTH, live, SIZE - part * WIDTH, WIDTH),)
        if ROPE:
            scores = products.add_scores(
                scores, queries[len(totals)], products.read(slot + SIZE, live, ROPE, ROPE), FEW
            )
        since = (position - cached).expand_dims(1 - ALONG)  # A row sees the new tokens up to its own.
        seen = since <= row // GROUP
        if WINDOW:
            seen &= since > row // GROUP - WINDOW
        scores = tl.where(seen, _logits(scores, factor, SOFT_CAP), -float("inf"))
        higher = tl.maximum(top, tl.max(scores, ALONG, keep_dims=True))
        weights, fade, top = tl.exp2(scores - higher), tl.exp2(top - higher), higher
        mass = mass * fade + (weights if FEW else tl.sum(weights, 1, keep_dims=True))
        weights = weights.to(tl.float16)
        updated: tl.tuple = ()
        for part in tl.static_range(len(totals)):
            updated += (products.add_values(totals[part] * fade, weights, values[part], FEW, WARPS),)
        totals = updated

    mass = tl.maximum(tl.sum(mass, 0, keep_dims=True) if FEW else mass, 1.0)
    factor, logsum = tl.load(v_scale) / mass, top + tl.log2(mass)
    partial = (place * KV_HEADS + head) * ROWS + row - first_row
    tl.store(logsums + partial, logsum, mask=asked & (pieces > 1))
    if lse is not None:
        tl.store(
            row_of(lse, (KV_HEADS * GROUP, 1), token, head, row, GROUP), natural(logsum), mask=asked & (pieces == 1)
        )
    for part in tl.static_range(len(totals)):
        total, column = products.in_order(totals[part] * factor, FEW, WARPS), part * WIDTH + channel
        if pieces == 1:
            tl.store(row_of(out, out_strides, token, head, row, GROUP) + column, total, mask=asked & (column < SIZE))
        else:
            tl.store(partials + partial * SIZE + column, total, mask=asked & (column < SIZE))


def attend(
    query: torch.Tensor,
    query_rope: torch.Tensor | None,
    cache: torch.Tensor,
    batch: Batch,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    scale: float,
    k_scale: torch.Tensor,
    v_scale: torch.Tensor,
    window: int,
    soft_cap: float,
    new_tokens: tuple[int, int],
    tile: Tile,
) -> None:
    """Writes the rows of the requests whose new tokens number from the first of `new_tokens` to the second.

    With `query_rope`, a row of the cache is a latent, which is key and value, and then its rotary part.
    """
    (tokens, heads, size), requests, kv_heads = query.shape, len(batch.seq_lens), cache.shape[1]
    group, (fewest, most) = heads // kv_heads, new_tokens
    members = min(requests, tokens // fewest)
    tiles = min(members * triton.cdiv(most * group, tile.rows), members + tokens * group // tile.rows)
    # With more tiles than programs, a long request among short ones must still be split.
    wanted = triton.cdiv(tile.resident * gpu_of(query.device).multiprocessors, kv_heads)
    spare = max(wanted - tiles, wanted // 2, 1)
    partials = query.new_empty(2 * spare, kv_heads, tile.rows, size, dtype=torch.float32)
    work = (
        partials,
        partials.new_empty(partials.shape[:3]),
        query.new_empty(1 + spare, SPLIT_FIELDS.value, dtype=torch.int32),
    )
    attend_kernel[(kv_heads * (tiles + spare),)](
        query,
        query_rope,
        cache.view(torch.int8),
        *batch,
        k_scale,
        v_scale,
        *work,
        out,
        lse,
        scale,
        requests,
        fewest,
        most,
        spare,
        batch.block_table.stride(0),
        query.stride()[:2],
        (query if query_rope is None else query_rope).stride()[:2],
        cache.stride()[:3],
        out.stride()[:2],
        BLOCK_SIZE=cache.shape[2],
        KV_HEADS=kv_heads,
        GROUP=group,
        SIZE=size,
        ROPE=0 if query_rope is None else query_rope.shape[2],
        WINDOW=window,
        SOFT_CAP=soft_cap,
        REQUESTS=max(1024, triton.next_power_of_2(requests)),
        WIDTH=64 if size <= 64 else 128,
        ROWS=tile.rows,
        POSITIONS=tile.positions,
        WARPS=tile.warps,
        num_warps=tile.warps,
        num_stages=tile.stages,
        # Left to guess, the assembler spills a little to make room for a program that would never come.
        maxnreg=min(255, _REGISTERS // (32 * tile.warps * tile.resident) // 8 * 8),
    )
    merge(*work, batch.query_start_loc, out, lse, tiles, min(tile.rows, most * group))
