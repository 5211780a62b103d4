"""The guard's rules in Triton. reference.py says what each kernel does, and records.py gives the shapes."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from attention_backends.guard import findings, geometry, records
from attention_backends.guard.rules import Rule

# A Triton kernel can read a global only if it is a constexpr.
NULL_BLOCK = tl.constexpr(geometry.NULL_BLOCK)
NO_TAG = tl.constexpr(records.NO_TAG)
POISONED = tl.constexpr(records.POISONED)
STAMP_MIX_1 = tl.constexpr(records.STAMP_MIX_1)
STAMP_MIX_2 = tl.constexpr(records.STAMP_MIX_2)

CODE = tl.constexpr(findings.CODE)
FIRST_WRITTEN = tl.constexpr(findings.FIRST_WRITTEN)
BLOCKS_READ = tl.constexpr(findings.BLOCKS_READ)
FINDING_COLUMNS = tl.constexpr(findings.FINDING_COLUMNS)
CLEAN = tl.constexpr(findings.CLEAN)
BLOCK_MASK = tl.constexpr(findings.BLOCK_MASK)
RULE_SHIFT = tl.constexpr(findings.RULE_SHIFT)
POSITION_SHIFT = tl.constexpr(findings.POSITION_SHIFT)

NO_RULE = tl.constexpr(-1)
PREFIX_RULE = tl.constexpr(Rule.PREFIX.value)
POISON_RULE = tl.constexpr(Rule.POISON.value)
OWNER_RULE = tl.constexpr(Rule.OWNER.value)
STAMP_RULE = tl.constexpr(Rule.STAMP.value)


def jit_for_any_size(kernel: Callable[..., None]) -> Any:
    """Specializes on no size and no address, so that the self-test at start-up compiles all that serving needs."""
    parameters = inspect.signature(kernel).parameters.values()
    variables = [parameter.name for parameter in parameters if parameter.annotation is not tl.constexpr]
    return triton.jit(
        kernel,
        do_not_specialize=[name for name in variables if not name.endswith("_ptr")],
        do_not_specialize_on_alignment=[name for name in variables if name.endswith("_ptr")],
    )


@triton.jit
def _stamp_of(tag: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    mixed = ((position.to(tl.int64) << 32) + token.to(tl.int64) + 1) * STAMP_MIX_1
    mixed = (mixed ^ (mixed >> 32)) * STAMP_MIX_2
    return ((mixed >> 32) ^ tag).to(tl.int32)


@triton.jit
def encode(position: tl.tensor, rule: tl.tensor, block_id: tl.tensor) -> tl.tensor:
    return (position.to(tl.int64) << POSITION_SHIFT) | (rule.to(tl.int64) << RULE_SHIFT) | (block_id & BLOCK_MASK)


@triton.jit
def first_read_of(first_written: tl.tensor, WINDOW: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    first_read = tl.zeros_like(first_written)
    if CHUNK > 0:
        first_read = first_written - first_written % CHUNK
    elif WINDOW > 0:
        first_read = tl.maximum(first_written + 1 - WINDOW, 0)
    return first_read


@triton.jit
def _store_finding(finding_ptr: tl.tensor, code: tl.tensor, first_written: tl.tensor, blocks_read: tl.tensor) -> None:
    tl.store(finding_ptr + CODE, code)
    tl.store(finding_ptr + FIRST_WRITTEN, first_written)
    tl.store(finding_ptr + BLOCKS_READ, blocks_read)


@jit_for_any_size
def stamp_kernel(
    owners_ptr: tl.tensor,
    num_blocks: tl.tensor,
    stamps_ptr: tl.tensor,
    stamps_stride: tl.tensor,
    lengths_ptr: tl.tensor,
    expected_ptr: tl.tensor,
    expected_width: tl.tensor,
    rows_ptr: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    input_ids_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    findings_ptr: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    CP_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """stamps[slot] = stamp_of(expected tag, position, token), for each token of the step. The grid is [requests]."""
    request = tl.program_id(0)
    row = tl.load(rows_ptr + request)
    begin = tl.load(query_start_loc_ptr + request)
    end = tl.load(query_start_loc_ptr + request + 1)
    first_written = tl.load(seq_lens_ptr + request) - (end - begin)
    _store_finding(findings_ptr + request * FINDING_COLUMNS, CLEAN, first_written, 0)

    for tile_begin in range(begin, end, TILE):
        token_index = tile_begin + tl.arange(0, TILE)
        position = first_written + token_index - begin
        slot = tl.load(slots_ptr + token_index, mask=token_index < end, other=0)
        block_id = slot // BLOCK_SIZE
        is_written = (block_id > NULL_BLOCK) & (block_id < num_blocks)

        block_index = position // (BLOCK_SIZE * CP_SIZE)
        has_tag = is_written & (block_index < expected_width)
        expected_tag = tl.load(expected_ptr + row * expected_width + block_index, mask=has_tag, other=NO_TAG)
        tag = tl.abs(expected_tag)  # The tag itself, even after a false hit.
        token = tl.load(input_ids_ptr + token_index, mask=is_written, other=0)
        stamp = _stamp_of(tag, position, token)
        tl.store(stamps_ptr + block_id * stamps_stride + slot % BLOCK_SIZE, stamp, mask=is_written)
        tl.store(lengths_ptr + block_id, 0, mask=is_written)

        # The owner's own program may race with this one, but all that it can store is POISONED too.
        owner = tl.load(owners_ptr + block_id, mask=is_written, other=NO_TAG)
        tl.store(owners_ptr + block_id, POISONED, mask=is_written & (owner != tag))


@triton.jit
def _broken_rule(expected_tag: tl.tensor, owner: tl.tensor) -> tl.tensor:
    """The reference's rules in reverse order, since here a later line overrules an earlier one."""
    rule = tl.where((owner != expected_tag) | (expected_tag == NO_TAG), OWNER_RULE, NO_RULE)
    rule = tl.where(owner == POISONED, POISON_RULE, rule)
    return tl.where(expected_tag < 0, PREFIX_RULE, rule)  # A false hit.


@triton.jit
def _tile_sum(stamp: tl.tensor, is_read: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """A sum that changes when one of a tile's stamps does. Every term is positive, so it is never 0."""
    term = (stamp.to(tl.int64) + (1 << 32)) * (2 * lane + 1)
    return tl.sum(tl.where(is_read, term, 0), 0)


@jit_for_any_size
def check_kernel(
    owners_ptr: tl.tensor,
    num_blocks: tl.tensor,
    stamps_ptr: tl.tensor,
    stamps_stride: tl.tensor,
    expected_ptr: tl.tensor,
    expected_width: tl.tensor,
    tile_sums_ptr: tl.tensor,
    tile_sums_width: tl.tensor,
    rows_ptr: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    input_ids_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    tokens_stride: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    table_width: tl.tensor,
    slots_ptr: tl.tensor,
    findings_ptr: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    CP_SIZE: tl.constexpr,
    CP_RANK: tl.constexpr,
    CP_INTERLEAVE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """findings[request, CODE] = the least code over the positions that the request read.

    The grid is [requests, splits]. A request's tiles of TILE positions are dealt to its splits in turn.
    """
    request = tl.program_id(0).to(tl.int64)
    split = tl.program_id(1)
    finding_ptr = findings_ptr + request * FINDING_COLUMNS
    row = tl.load(rows_ptr + request)
    begin = tl.load(query_start_loc_ptr + request)
    first_written = tl.load(finding_ptr + FIRST_WRITTEN).to(tl.int32)
    seq_len = first_written + tl.load(query_start_loc_ptr + request + 1) - begin
    first_read = first_read_of(first_written, WINDOW, CHUNK)
    if split == 0:
        span = BLOCK_SIZE * CP_SIZE
        tl.store(finding_ptr + BLOCKS_READ, (seq_len - 1) // span - first_read // span + 1)

    codes = tl.full([TILE], CLEAN, tl.int64)
    lane = tl.arange(0, TILE)
    for tile in range(first_read // TILE + split, tl.cdiv(seq_len, TILE), tl.num_programs(1)):
        # Where each position lies, as in `Geometry.locate`.
        position = tile * TILE + lane
        run = position // CP_INTERLEAVE
        is_read = (position >= first_read) & (position < seq_len) & (run % CP_SIZE == CP_RANK)
        local_position = run // CP_SIZE * CP_INTERLEAVE + position % CP_INTERLEAVE
        block_index = local_position // BLOCK_SIZE
        offset = local_position % BLOCK_SIZE

        # What the records say of it. A faulty table may name any block.
        has_tag = is_read & (block_index < expected_width)
        expected_tag = tl.load(expected_ptr + row * expected_width + block_index, mask=has_tag, other=NO_TAG)
        is_in_table = is_read & (block_index < table_width)
        block_id = tl.load(table_ptr + request * table_stride + block_index, mask=is_in_table, other=NULL_BLOCK)
        block_id = block_id.to(tl.int64)
        exists = is_read & (block_id >= 0) & (block_id < num_blocks)
        owner = tl.load(owners_ptr + block_id, mask=exists, other=NO_TAG)
        stamp = tl.load(stamps_ptr + block_id * stamps_stride + offset, mask=exists, other=0)

        # vLLM keeps `tokens` in host memory. Once a tile of accepted tokens has passed, its stamps are compared with
        # their sum instead, so a step reads across the bus only the tiles that are new or have changed.
        tile_sum_ptr = tile_sums_ptr + row * tile_sums_width + tile
        is_accepted = ((tile + 1) * TILE <= first_written) & (tile < tile_sums_width)
        tile_sum = _tile_sum(stamp, is_read, lane)
        needs_token = is_read & (tile_sum != tl.load(tile_sum_ptr, mask=is_accepted, other=0))
        is_new = position >= first_written
        token_index = begin + position - first_written
        old_token = tl.load(tokens_ptr + row * tokens_stride + position, mask=needs_token & ~is_new, other=0)
        new_token = tl.load(input_ids_ptr + token_index, mask=needs_token & is_new, other=0)
        token = old_token + new_token  # At most one of the two was loaded, and the other is 0.
        is_loaded = stamp == expected_tag.to(tl.int32)
        has_wrong_stamp = needs_token & ~is_loaded & (stamp != _stamp_of(expected_tag, position, token))
        if (tile + 1) * TILE > first_written:
            # A write that went astray may find the right stamp here all the same, left by a rejected draft.
            slot = tl.load(slots_ptr + token_index, mask=is_read & is_new, other=-1)
            has_wrong_stamp |= (slot >= 0) & (slot != block_id * BLOCK_SIZE + offset)

        rule = _broken_rule(expected_tag, owner)
        is_broken = is_read & ((rule != NO_RULE) | has_wrong_stamp)
        rule = tl.where(rule == NO_RULE, STAMP_RULE, rule)
        codes = tl.minimum(codes, tl.where(is_broken, encode(position, rule, block_id), CLEAN))
        tl.store(tile_sum_ptr, tile_sum, mask=is_accepted & (tl.max(is_broken.to(tl.int32), 0) == 0))

    earliest = tl.min(codes, 0)
    if earliest != CLEAN:
        tl.atomic_min(finding_ptr + CODE, earliest)


@jit_for_any_size
def check_states_kernel(
    owners_ptr: tl.tensor,
    num_blocks: tl.tensor,
    expected_ptr: tl.tensor,
    expected_width: tl.tensor,
    rows_ptr: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    table_width: tl.tensor,
    findings_ptr: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    STATE_BLOCKS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """findings[request, CODE] = the least code over the blocks of the request's states. The grid is [requests]."""
    request = tl.program_id(0)
    row = tl.load(rows_ptr + request)
    seq_len = tl.load(seq_lens_ptr + request)
    num_tokens = tl.load(query_start_loc_ptr + request + 1) - tl.load(query_start_loc_ptr + request)
    first_written = seq_len - num_tokens
    first_target = (seq_len - 1) // BLOCK_SIZE
    source = tl.where(first_written > 0, (first_written - 1) // BLOCK_SIZE, first_target)

    lane = tl.arange(0, LANES)
    block_index = tl.where(lane < STATE_BLOCKS, first_target + lane, source)  # The spare lanes all take the source.
    has_tag = block_index < expected_width
    expected_tag = tl.load(expected_ptr + row * expected_width + block_index, mask=has_tag, other=NO_TAG)
    is_in_table = block_index < table_width
    block_id = tl.load(table_ptr + request * table_stride + block_index, mask=is_in_table, other=NULL_BLOCK)
    block_id = block_id.to(tl.int64)
    owner = tl.load(owners_ptr + block_id, mask=(block_id >= 0) & (block_id < num_blocks), other=NO_TAG)

    is_sound = tl.where(expected_tag == NO_TAG, block_id == NULL_BLOCK, owner == expected_tag)
    code = encode(first_written, tl.where(expected_tag < 0, PREFIX_RULE, OWNER_RULE), block_id)
    earliest = tl.min(tl.where(is_sound, CLEAN, code), 0)
    blocks_read = STATE_BLOCKS + (source != first_target).to(tl.int32)
    _store_finding(findings_ptr + request * FINDING_COLUMNS, earliest, first_written, blocks_read)
