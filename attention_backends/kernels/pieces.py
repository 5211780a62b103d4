"""How attention's work is cut along the context, and put together again.

A row is one head of one new token, and a tile is the rows that share a read of the cache. Each tile's context is cut
into pieces of about one length, whichever request it belongs to. Lengths are read on the device, so a CUDA graph stays
right, and balanced, as they change.
"""

import torch
import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)  # Finite, so that a row that sees nothing makes no NaN.
SPLIT_FIELDS = tl.constexpr(4)
_SHORTEST_PIECE = tl.constexpr(128)
_TERMS, _DEEP, _SHALLOW = tl.constexpr(2048), tl.constexpr(64), tl.constexpr(4)  # Terms and pieces merged at a time.


@triton.jit
def find_piece(
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    splits: tl.tensor,
    requests: tl.tensor,
    fewest: tl.tensor,
    most: tl.tensor,
    spare: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WINDOW: tl.constexpr,
    REQUESTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's request, first row, piece, number of pieces and place among the partial results.

    Only requests with `fewest` to `most` new tokens count. They get a program for each tile and up to `spare` more,
    which makes under `spare` split tiles and `2 * spare` partial results. Any further program gets no pieces.
    `splits` receives the number of split tiles, and then a record of each.
    """
    program, each = tl.program_id(0) // KV_HEADS, tl.arange(0, REQUESTS)
    starts = tl.load(query_start_loc + each, mask=each < requests, other=0)
    new = tl.load(query_start_loc + each + 1, mask=each < requests, other=0) - starts
    lengths = tl.load(seq_lens + each, mask=each < requests, other=0)
    if WINDOW:
        lengths = tl.minimum(lengths, WINDOW + ROWS // GROUP)
    lengths = tl.cdiv(tl.maximum(lengths, 1), _SHORTEST_PIECE)
    tiles = tl.where((new >= fewest) & (new <= most), tl.cdiv(new * GROUP, ROWS), 0)
    counts = tl.cdiv(lengths, tl.maximum(tl.cdiv(tl.sum(tiles * lengths, 0), spare), 1))
    ends = tl.cumsum(tiles * counts, 0)
    own = (ends > program) & (ends - tiles * counts <= program)

    # Sums over the batch take a barrier each, so they go two at a time.
    split_tiles = tl.where(counts > 1, tiles, 0)
    before = tl.sum(tl.where(ends <= program, (split_tiles * counts).to(tl.int64) << 32 | split_tiles, 0), 0)
    found = tl.sum(tl.where(own, (ends - 1 - program).to(tl.int64) << 32 | each << 12 | counts, 0), 0)
    request, pieces, index = found.to(tl.int32) >> 12, found.to(tl.int32) & 4095, (found >> 32).to(tl.int32)
    place = (before >> 32).to(tl.int32) + index
    # The index counts down, so the tiles with the longest contexts start first.
    tile, piece = index // tl.maximum(pieces, 1), index % tl.maximum(pieces, 1)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(splits, before.to(tl.int32))
    if pieces > 1 and piece == 0 and tl.program_id(0) % KV_HEADS == 0:
        record = splits + (1 + before.to(tl.int32) + tile) * SPLIT_FIELDS
        tl.store(record, request)
        tl.store(record + 1, tile * ROWS)
        tl.store(record + 2, place)
        tl.store(record + 3, pieces)
    return request, tile * ROWS, piece, pieces, place


@triton.jit
def row_of(
    tensor: tl.tensor, strides: tl.tuple, token: tl.tensor, head: tl.tensor, row: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    """In a tensor of [tokens, heads, ...], given the request's first token and the key head."""
    tensor += token.to(tl.int64) * strides[0] + head.to(tl.int64) * GROUP * strides[1]
    return tensor + (row // GROUP).to(tl.int64) * strides[0] + (row % GROUP).to(tl.int64) * strides[1]


@triton.jit
def natural(logsum: tl.tensor) -> tl.tensor:
    """From base two."""
    return tl.where(logsum > LOWEST / 2, logsum / LOG2_E, -float("inf"))


@triton.jit
def _merge_values(
    partials: tl.tensor,
    logsums: tl.tensor,
    splits: tl.tensor,
    query_start_loc: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    out_strides: tl.tuple,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    VALUES: tl.constexpr = _TERMS // PIECES
    head, record = tl.program_id(1), splits + (1 + tl.program_id(2)) * SPLIT_FIELDS
    request, first_row, first, count = tl.load(record), tl.load(record + 1), tl.load(record + 2), tl.load(record + 3)
    if tl.program_id(2) >= tl.load(splits):
        return
    token = tl.load(query_start_loc + request)
    rows = tl.minimum((tl.load(query_start_loc + request + 1) - token) * GROUP - first_row, ROWS)
    value = tl.program_id(0) * VALUES + tl.arange(0, VALUES)[None, :]
    asked = value // SIZE < rows
    top, mass = tl.full([PIECES, VALUES], LOWEST, tl.float32), tl.zeros([PIECES, VALUES], tl.float32)
    total = tl.zeros([PIECES, VALUES], tl.float32)
    for done in range(0, count, PIECES):
        piece = done + tl.arange(0, PIECES)[:, None]
        at = ((first + piece) * KV_HEADS + head) * ROWS
        logsum = tl.load(logsums + at + value // SIZE, mask=asked & (piece < count), other=LOWEST)
        part = tl.load(partials + at * SIZE + value, mask=asked & (piece < count), other=0)
        higher = tl.maximum(top, logsum)
        weight, fade, top = tl.exp2(logsum - higher), tl.exp2(top - higher), higher
        mass, total = mass * fade + weight, total * fade + part * weight
    highest = tl.max(top, 0, keep_dims=True)
    fade = tl.exp2(top - highest)
    whole = tl.sum(mass * fade, 0, keep_dims=True)
    result, row = tl.sum(total * fade, 0, keep_dims=True) / whole, first_row + value // SIZE
    tl.store(row_of(out, out_strides, token, head, row, GROUP) + value % SIZE, result, mask=asked)
    if lse is not None:
        lse = row_of(lse, (KV_HEADS * GROUP, 1), token, head, row, GROUP)
        tl.store(lse, natural(highest + tl.log2(whole)), mask=asked & (value % SIZE == 0))


@triton.jit(do_not_specialize=["depth"], do_not_specialize_on_alignment=["query_start_loc"])
def merge_kernel(
    partials: tl.tensor,
    logsums: tl.tensor,
    splits: tl.tensor,
    query_start_loc: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    out_strides: tl.tuple,
    depth: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Some values of one split tile. Both depths are in one build, so that no batch has to wait for the compiler."""
    if depth == _DEEP:
        _merge_values(
            partials, logsums, splits, query_start_loc, out, lse, out_strides, KV_HEADS, GROUP, SIZE, ROWS, _DEEP
        )
    else:
        _merge_values(
            partials, logsums, splits, query_start_loc, out, lse, out_strides, KV_HEADS, GROUP, SIZE, ROWS, _SHALLOW
        )


def merge(
    partials: torch.Tensor,
    logsums: torch.Tensor,
    splits: torch.Tensor,
    query_start_loc: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    tiles: int,
    used_rows: int,
) -> None:
    """Of at most `tiles` tiles, with at most `used_rows` each. Few tiles have many pieces, and many have few."""
    places, kv_heads, rows, size = partials.shape
    depth = (_DEEP if places > 48 * tiles else _SHALLOW).value
    merge_kernel[triton.cdiv(used_rows * size * depth, _TERMS.value), kv_heads, min(tiles, len(splits) - 1)](
        partials,
        logsums,
        splits,
        query_start_loc,
        out,
        lse,
        out.stride()[:2],
        depth,
        kv_heads,
        out.shape[1] // kv_heads,
        size,
        rows,
    )
