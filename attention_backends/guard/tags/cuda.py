"""The guard's rules in Triton. Every length is read on the device, so a launch never waits for it."""

import torch
import triton
import triton.language as tl

from attention_backends.guard.tags.reference import CLEAN, CORRUPT, POISON, TILE, Geometry, Records, Rule, Step

_PROGRAMS = 1024  # Enough to fill the GPU; a request's positions are dealt among its share of them.
_MAX_SPLITS = 64

_CLEAN, _POISON_TAG, _CORRUPT_TAG = map(tl.constexpr, (CLEAN, POISON, CORRUPT))
_PREFIX, _POISON, _OWNER, _STAMP, _CHECKSUM = (tl.constexpr(int(rule)) for rule in Rule)

# With sizes and addresses left general, the self-test at start-up compiles all that serving needs.
_SIZES = ["blocks", "stamps_stride", "expected_width", "table_width", "table_stride", "tokens_stride", "tiles"]
_TENSORS = ["owners", "stamps", "expected", "rows", "query_start_loc", "input_ids", "verdicts"]


@triton.jit
def _stamp_of(tag: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    mixed = ((position.to(tl.int64) << 32) + token.to(tl.int64) + 1) * 0x2545F4914F6CDD1D
    return ((mixed ^ mixed >> 32) * 0x5851F42D4C957F2D >> 32 ^ tag).to(tl.int32)


@triton.jit
def _store_verdict(verdict: tl.tensor, code: tl.tensor, start: tl.tensor, blocks: tl.tensor) -> None:
    tl.store(verdict, code)
    tl.store(verdict + 1, start)
    tl.store(verdict + 2, blocks)


@triton.jit(do_not_specialize=_SIZES[:3], do_not_specialize_on_alignment=[*_TENSORS, "checksums", "seq_lens", "slots"])
def stamp_kernel(
    owners: tl.tensor,
    stamps: tl.tensor,
    checksums: tl.tensor,
    expected: tl.tensor,
    rows: tl.tensor,
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    input_ids: tl.tensor,
    slots: tl.tensor,
    verdicts: tl.tensor,
    blocks: tl.tensor,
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
    _store_verdict(verdicts + 3 * request, _CLEAN, start, 0)
    for tile in range(begin, end, TILE):
        at = tile + tl.arange(0, TILE)
        position = start + at - begin
        slot = tl.load(slots + at, mask=at < end, other=0)
        block = slot // BLOCK_SIZE
        written = (block > 0) & (block < blocks)
        index = position // (BLOCK_SIZE * CP_SIZE)
        tag = tl.abs(tl.load(expected + row * expected_width + index, mask=written & (index < expected_width), other=0))
        token = tl.load(input_ids + at, mask=written, other=0)
        tl.store(stamps + block * stamps_stride + slot % BLOCK_SIZE, _stamp_of(tag, position, token), mask=written)
        tl.store(checksums + block, 0, mask=written)
        # The owner's own write may race with this one, but it can only store POISON too.
        foreign = written & (tl.load(owners + block, mask=written, other=0) != tag)
        tl.store(owners + block, _POISON_TAG, mask=foreign)


@triton.jit(
    do_not_specialize=_SIZES, do_not_specialize_on_alignment=[*_TENSORS, "verified", "tokens", "block_table", "slots"]
)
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
    slots: tl.tensor,
    verdicts: tl.tensor,
    blocks: tl.tensor,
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
    start = tl.load(verdicts + 3 * request + 1).to(tl.int32)
    length = start + tl.load(query_start_loc + request + 1) - begin
    first = 0
    if CHUNK > 0:
        first = start - start % CHUNK
    elif WINDOW > 0:
        first = tl.maximum(start + 1 - WINDOW, 0)
    if tl.program_id(1) == 0:
        span = BLOCK_SIZE * CP_SIZE
        tl.store(verdicts + 3 * request + 2, (length - 1) // span - first // span + 1)

    codes = tl.full([TILE], _CLEAN, tl.int64)
    lane = tl.arange(0, TILE)
    for tile in range(first // TILE + tl.program_id(1), tl.cdiv(length, TILE), tl.num_programs(1)):
        position = tile * TILE + lane
        run = position // CP_INTERLEAVE
        read = (position >= first) & (position < length) & (run % CP_SIZE == CP_RANK)
        local = run // CP_SIZE * CP_INTERLEAVE + position % CP_INTERLEAVE
        index = local // BLOCK_SIZE
        tag = tl.load(expected + row * expected_width + index, mask=read & (index < expected_width), other=0)
        block = tl.load(block_table + request * table_stride + index, mask=read & (index < table_width), other=0)
        block = block.to(tl.int64)
        exists = read & (block >= 0) & (block < blocks)
        owner = tl.load(owners + block, mask=exists, other=0)
        found = tl.load(stamps + block * stamps_stride + local % BLOCK_SIZE, mask=exists, other=0)

        # vLLM keeps `tokens` in host memory. Once a tile of accepted tokens has passed, its stamps are compared with
        # their checksum instead, so a step reads across the bus only the tiles that are new or have changed.
        settled = ((tile + 1) * TILE <= start) & (tile < tiles)
        checksum = tl.sum(tl.where(read, (found.to(tl.int64) + (1 << 32)) * (2 * lane + 1), 0), 0)
        unproven = read & (checksum != tl.load(verified + row * tiles + tile, mask=settled, other=0))
        old = tl.load(tokens + row * tokens_stride + position, mask=unproven & (position < start), other=0)
        new = tl.load(input_ids + begin + position - start, mask=unproven & (position >= start), other=0)

        owned = (tag > 0) & (owner == tag)
        broken = (read & ~owned) | (unproven & (found != _stamp_of(tag, position, old + new)))
        if (tile + 1) * TILE > start:
            slot = tl.load(slots + begin + position - start, mask=read & (position >= start), other=-1)
            broken |= (slot >= 0) & (slot != block * BLOCK_SIZE + local % BLOCK_SIZE)
        tl.store(verified + row * tiles + tile, checksum, mask=settled & (tl.max(broken.to(tl.int32), 0) == 0))
        rule = tl.where(owner == _CORRUPT_TAG, _CHECKSUM, tl.where(owned, _STAMP, _OWNER))
        rule = tl.where(tag < 0, _PREFIX, tl.where(owner == _POISON_TAG, _POISON, rule))
        code = position.to(tl.int64) << 35 | rule.to(tl.int64) << 32 | block & 0xFFFFFFFF
        codes = tl.minimum(codes, tl.where(broken, code, _CLEAN))
    earliest = tl.min(codes, 0)
    if earliest != _CLEAN:
        tl.atomic_min(verdicts + 3 * request, earliest)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=[*_TENSORS, "seq_lens", "block_table"])
def check_states_kernel(
    owners: tl.tensor,
    expected: tl.tensor,
    rows: tl.tensor,
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    block_table: tl.tensor,
    verdicts: tl.tensor,
    blocks: tl.tensor,
    expected_width: tl.tensor,
    table_width: tl.tensor,
    table_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    STATES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    row, length = tl.load(rows + request), tl.load(seq_lens + request)
    start = length - (tl.load(query_start_loc + request + 1) - tl.load(query_start_loc + request))
    last = (length - 1) // BLOCK_SIZE
    source = tl.where(start > 0, (start - 1) // BLOCK_SIZE, last)
    lane = tl.arange(0, LANES)
    index = tl.where(lane < STATES, last + lane, source)
    tag = tl.load(expected + row * expected_width + index, mask=index < expected_width, other=0)
    block = tl.load(block_table + request * table_stride + index, mask=index < table_width, other=0).to(tl.int64)
    owner = tl.load(owners + block, mask=(block >= 0) & (block < blocks), other=0)
    code = start.to(tl.int64) << 35 | tl.full([], _OWNER, tl.int64) << 32 | block & 0xFFFFFFFF
    earliest = tl.min(tl.where(tl.where(tag != 0, owner != tag, block != 0), code, _CLEAN), 0)
    _store_verdict(verdicts + 3 * request, earliest, start, STATES + (source != last).to(tl.int32))


def _sizes(records: Records) -> tuple[int, int, int]:
    return len(records.owners), records.stamps.stride(0), records.expected.shape[1]


def operands(*arguments: object) -> tuple[object, ...]:
    """These kernels take tensors as they are."""
    return arguments


def stamp(records: Records, geometry: Geometry, step: Step, verdicts: torch.Tensor) -> None:
    stamp_kernel[(len(step.rows),)](
        *records[:4],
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
        records.owners,
        records.stamps,
        records.expected,
        records.verified,
        step.rows,
        step.query_start_loc,
        step.input_ids,
        step.tokens,
        step.block_table,
        step.slots,
        verdicts,
        *_sizes(records),
        step.block_table.shape[1],
        step.block_table.stride(0),
        step.tokens.stride(0),
        records.verified.shape[1],
        *geometry[:6],
        TILE,
        maxnreg=96,  # Left to guess, the assembler spills a little.
    )


def check_states(records: Records, geometry: Geometry, step: Step, verdicts: torch.Tensor) -> None:
    check_states_kernel[(len(step.rows),)](
        records.owners,
        records.expected,
        step.rows,
        step.query_start_loc,
        step.seq_lens,
        step.block_table,
        verdicts,
        len(records.owners),
        records.expected.shape[1],
        step.block_table.shape[1],
        step.block_table.stride(0),
        geometry.block_size,
        geometry.states,
        triton.next_power_of_2(geometry.states + 1),
        num_warps=1,
    )
