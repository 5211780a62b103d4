"""The guard's rules in Triton. Every length is read on the device, so a launch never waits for it."""

import torch
import triton
import triton.language as tl

from attention_backends.kernels.tags.reference import CLEAN, POISON, TILE, Geometry, Records, Rule, Step

_PROGRAMS = 1024  # Enough to fill the GPU; a request's positions are dealt among its share of them.
_MAX_SPLITS = 64

_CLEAN, _POISON_TAG = tl.constexpr(CLEAN), tl.constexpr(POISON)
_PREFIX, _POISON, _OWNER, _STAMP = (tl.constexpr(int(rule)) for rule in Rule)

# With sizes and addresses left general, the self-test at start-up compiles all that serving needs.
_SIZES = ["pages", "stamps_stride", "expected_width", "table_width", "table_stride", "tokens_stride", "tiles"]
_TENSORS = ["owners", "stamps", "expected", "rows", "query_start_loc", "input_ids", "verdicts"]


@triton.jit
def _stamp_of(tag: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    mixed = ((position.to(tl.int64) << 32) + token.to(tl.int64) + 1) * 0x2545F4914F6CDD1D
    return ((mixed ^ mixed >> 32) * 0x5851F42D4C957F2D >> 32 ^ tag).to(tl.int32)


@triton.jit(do_not_specialize=_SIZES[:3], do_not_specialize_on_alignment=[*_TENSORS, "seq_lens", "slots"])
def stamp_kernel(
    owners: tl.tensor,
    stamps: tl.tensor,
    expected: tl.tensor,
    rows: tl.tensor,
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    input_ids: tl.tensor,
    slots: tl.tensor,
    verdicts: tl.tensor,
    pages: tl.tensor,
    stamps_stride: tl.tensor,
    expected_width: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    CP_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    row = tl.load(rows + request)
    begin, end = tl.load(query_start_loc + request), tl.load(query_start_loc + request + 1)
    start = tl.load(seq_lens + request) - (end - begin)
    tl.store(verdicts + 2 * request, _CLEAN)
    tl.store(verdicts + 2 * request + 1, start.to(tl.int64))
    for tile in range(begin, end, TILE):
        at = tile + tl.arange(0, TILE)
        position = start + at - begin
        slot = tl.load(slots + at, mask=at < end, other=0)
        page = slot // BLOCK_SIZE
        written = (page > 0) & (page < pages)
        index = position // (BLOCK_SIZE * CP_SIZE)
        tag = tl.abs(tl.load(expected + row * expected_width + index, mask=written & (index < expected_width), other=0))
        token = tl.load(input_ids + at, mask=written, other=0)
        tl.store(stamps + page * stamps_stride + slot % BLOCK_SIZE, _stamp_of(tag, position, token), mask=written)
        # The owner's own write may race with this one, but it can only store POISON too.
        foreign = written & (tl.load(owners + page, mask=written, other=0) != tag)
        tl.store(owners + page, _POISON_TAG, mask=foreign)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=[*_TENSORS, "verified", "tokens", "block_table"])
def check_kernel(
    owners: tl.tensor,
    stamps: tl.tensor,
    expected: tl.tensor,
    verified: tl.tensor,
    rows: tl.tensor,
    query_start_loc: tl.tensor,
    input_ids: tl.tensor,
    tokens: tl.tensor,
    block_table: tl.tensor,
    verdicts: tl.tensor,
    pages: tl.tensor,
    stamps_stride: tl.tensor,
    expected_width: tl.tensor,
    table_width: tl.tensor,
    table_stride: tl.tensor,
    tokens_stride: tl.tensor,
    tiles: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    CP_SIZE: tl.constexpr,
    CP_RANK: tl.constexpr,
    CP_INTERLEAVE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + request)
    begin = tl.load(query_start_loc + request)
    start = tl.load(verdicts + 2 * request + 1).to(tl.int32)
    length = start + tl.load(query_start_loc + request + 1) - begin
    first = 0
    if CHUNK > 0:
        first = start - start % CHUNK
    elif WINDOW > 0:
        first = tl.maximum(start + 1 - WINDOW, 0)

    codes = tl.full([TILE], _CLEAN, tl.int64)
    lane = tl.arange(0, TILE)
    for tile in range(first // TILE + tl.program_id(1), tl.cdiv(length, TILE), tl.num_programs(1)):
        position = tile * TILE + lane
        run = position // CP_INTERLEAVE
        read = (position >= first) & (position < length) & (run % CP_SIZE == CP_RANK)
        local = run // CP_SIZE * CP_INTERLEAVE + position % CP_INTERLEAVE
        index = local // BLOCK_SIZE
        tag = tl.load(expected + row * expected_width + index, mask=read & (index < expected_width), other=0)
        page = tl.load(block_table + request * table_stride + index, mask=read & (index < table_width), other=0)
        page = page.to(tl.int64)
        exists = read & (page >= 0) & (page < pages)
        owner = tl.load(owners + page, mask=exists, other=0)
        found = tl.load(stamps + page * stamps_stride + local % BLOCK_SIZE, mask=exists, other=0)

        # vLLM keeps `tokens` in host memory. Once a tile of accepted tokens has passed, its stamps are compared with
        # their digest instead, so a step reads across the bus only the tiles that are new or have changed.
        settled = ((tile + 1) * TILE <= start) & (tile < tiles)
        digest = tl.sum(tl.where(read, (found.to(tl.int64) + (1 << 32)) * (2 * lane + 1), 0), 0)
        unproven = read & (digest != tl.load(verified + row * tiles + tile, mask=settled, other=0))
        old = tl.load(tokens + row * tokens_stride + position, mask=unproven & (position < start), other=0)
        new = tl.load(input_ids + begin + position - start, mask=unproven & (position >= start), other=0)

        owned = (tag > 0) & (owner == tag)
        broken = (read & ~owned) | (unproven & (found != _stamp_of(tag, position, old + new)))
        tl.store(verified + row * tiles + tile, digest, mask=settled & (tl.max(broken.to(tl.int32), 0) == 0))
        rule = tl.where(tag < 0, _PREFIX, tl.where(owner == _POISON_TAG, _POISON, tl.where(owned, _STAMP, _OWNER)))
        code = position.to(tl.int64) << 34 | rule.to(tl.int64) << 32 | page & 0xFFFFFFFF
        codes = tl.minimum(codes, tl.where(broken, code, _CLEAN))
    earliest = tl.min(codes, 0)
    if earliest != _CLEAN:
        tl.atomic_min(verdicts + 2 * request, earliest)


def _sizes(records: Records) -> tuple[int, int, int]:
    return len(records.owners), records.stamps.stride(0), records.expected.shape[1]


def stamp(records: Records, geometry: Geometry, step: Step, verdicts: torch.Tensor) -> None:
    stamp_kernel[(len(step.rows),)](
        *records[:3],
        step.rows,
        step.query_start_loc,
        step.seq_lens,
        step.input_ids,
        step.slots,
        verdicts,
        *_sizes(records),
        geometry.block_size,
        geometry.cp_size,
        TILE,
    )


def check(records: Records, geometry: Geometry, step: Step, verdicts: torch.Tensor) -> None:
    requests = len(step.rows)
    check_kernel[requests, min(triton.cdiv(_PROGRAMS, requests), _MAX_SPLITS)](
        *records,
        step.rows,
        step.query_start_loc,
        step.input_ids,
        step.tokens,
        step.block_table,
        verdicts,
        *_sizes(records),
        step.block_table.shape[1],
        step.block_table.stride(0),
        step.tokens.stride(0),
        records.verified.shape[1],
        *geometry,
        TILE,
        maxnreg=96,  # Left to guess, the assembler spills a little.
    )
