"""Checksums and sentinels in Triton. layout.py has the formulas, and reference.py says what each kernel does."""

import triton
import triton.language as tl

from attention_backends.guard.checksums import layout
from attention_backends.guard.checksums.layout import Piece
from attention_backends.guard.rules import Rule
from attention_backends.guard.tags.cuda_kernels import (
    CLEAN,
    CODE,
    FINDING_COLUMNS,
    FIRST_WRITTEN,
    NO_TAG,
    NULL_BLOCK,
    encode,
    first_read_of,
    jit_for_any_size,
)

# A Triton kernel can read a global only if it is a constexpr.
KEY_MULTIPLIER = tl.constexpr(layout.KEY_MULTIPLIER)
KEY_SHIFT = tl.constexpr(layout.KEY_SHIFT)
PIECE_WORDS = tl.constexpr(layout.PIECE_WORDS)
SENTINEL_WORDS = tl.constexpr(layout.SENTINEL_WORDS)
OVERWRITE_RULE = tl.constexpr(Rule.OVERWRITE.value)

PIECE_COLUMNS = tl.constexpr(len(Piece._fields))
ADDRESS, BLOCK_STRIDE, PART_STRIDE, ENTRIES_IN_PART, ENTRY_STRIDE, NUM_WORDS, SLOTS_PER_ENTRY = map(
    tl.constexpr, range(len(Piece._fields))
)

PIECE_TILE = tl.constexpr(16)  # The pieces of each slot that a program reads at once.


@triton.jit
def key_of(number: tl.tensor) -> tl.tensor:
    key = number.to(tl.uint32) * tl.full([], KEY_MULTIPLIER, tl.uint32)
    return (key ^ (key >> KEY_SHIFT)).to(tl.uint64)


@triton.jit
def _sums_of_slots(
    pieces_ptr: tl.tensor,
    num_pieces: tl.tensor,
    block_id: tl.tensor,
    offset: tl.tensor,
    is_read: tl.tensor,
    WORDS: tl.constexpr,
) -> tl.tensor:
    """For each slot, the keyed sum of the first WORDS of each piece. A tile is [slots, pieces, words]."""
    block_id = block_id[:, None]
    offset = offset.to(tl.int32)[:, None]
    word = tl.arange(0, WORDS)[None, None, :]
    total = tl.zeros(is_read.shape, tl.uint64)
    for tile_begin in range(0, num_pieces, PIECE_TILE):
        piece = (tile_begin + tl.arange(0, PIECE_TILE))[None, :]
        piece_ptr = pieces_ptr + tl.minimum(piece, num_pieces - 1) * PIECE_COLUMNS
        slots_per_entry = tl.load(piece_ptr + SLOTS_PER_ENTRY).to(tl.int32)
        entry = (offset + 1) // slots_per_entry - 1
        has_piece = is_read[:, None] & (piece < num_pieces) & (entry >= 0)
        if WORDS == PIECE_WORDS:  # A checksum, which has an entry only in the slot that completes it.
            has_piece &= (entry + 1) * slots_per_entry == offset + 1
        entries_in_part = tl.load(piece_ptr + ENTRIES_IN_PART).to(tl.int32)
        address = tl.load(piece_ptr + ADDRESS) + block_id * tl.load(piece_ptr + BLOCK_STRIDE)
        address += entry // entries_in_part * tl.load(piece_ptr + PART_STRIDE)
        address += entry % entries_in_part * tl.load(piece_ptr + ENTRY_STRIDE)
        num_words = tl.where(has_piece, tl.load(piece_ptr + NUM_WORDS).to(tl.int32), 0)

        words_ptr = address.to(tl.pointer_type(tl.uint32))[:, :, None] + word
        words = tl.load(words_ptr, mask=word < num_words[:, :, None], other=0)
        terms = words.to(tl.uint64) * key_of(piece[:, :, None] * PIECE_WORDS + 1 + word)
        total += tl.sum(tl.sum(terms, 2), 1)
    return total.to(tl.int64)


@triton.jit
def _sentinels_of_slots(
    pieces_ptr: tl.tensor, num_layers: tl.tensor, block_id: tl.tensor, offset: tl.tensor, is_read: tl.tensor
) -> tl.tensor:
    total = _sums_of_slots(pieces_ptr, num_layers, block_id, offset, is_read, SENTINEL_WORDS)
    return (total ^ (total >> 32)).to(tl.int32)


@jit_for_any_size
def record_kernel(
    pieces_ptr: tl.tensor,
    num_pieces: tl.tensor,
    num_layers: tl.tensor,
    lengths_ptr: tl.tensor,
    num_blocks: tl.tensor,
    checksums_ptr: tl.tensor,
    sentinels_ptr: tl.tensor,
    sums_stride: tl.tensor,
    slots_ptr: tl.tensor,
    num_slots: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """checksums[slot] and sentinels[slot] = those of its bytes. The grid is [tiles of slots]."""
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    slot = tl.load(slots_ptr + index, mask=index < num_slots, other=0)
    block_id = slot // BLOCK_SIZE
    offset = slot % BLOCK_SIZE
    is_written = (block_id > NULL_BLOCK) & (block_id < num_blocks)

    checksum = _sums_of_slots(pieces_ptr, num_pieces, block_id, offset, is_written, PIECE_WORDS)
    sentinel = _sentinels_of_slots(pieces_ptr, num_layers, block_id, offset, is_written)
    tl.store(checksums_ptr + block_id * sums_stride + offset, checksum, mask=is_written)
    tl.store(sentinels_ptr + block_id * sums_stride + offset, sentinel, mask=is_written)
    tl.atomic_max(lengths_ptr + block_id, offset + 1, mask=is_written)


@jit_for_any_size
def verify_kernel(
    pieces_ptr: tl.tensor,
    num_pieces: tl.tensor,
    owners_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    checksums_ptr: tl.tensor,
    sums_stride: tl.tensor,
    block_ids_ptr: tl.tensor,
    tags_ptr: tl.tensor,
    changed_ptr: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """changed[item] = its tag, if a slot differs from its checksum. The grid is [items, tiles of a block's slots]."""
    item = tl.program_id(0)
    block_id = tl.load(block_ids_ptr + item)
    tag = tl.load(tags_ptr + item)
    first_offset = tl.program_id(1) * TILE
    length = tl.load(lengths_ptr + block_id)
    if (first_offset >= length) | (tl.load(owners_ptr + block_id) != tag):
        return

    offset = first_offset + tl.arange(0, TILE)
    is_written = offset < length
    block_ids = block_id + tl.zeros([TILE], tl.int64)
    checksum = _sums_of_slots(pieces_ptr, num_pieces, block_ids, offset, is_written, PIECE_WORDS)
    recorded = tl.load(checksums_ptr + block_id * sums_stride + offset, mask=is_written, other=0)
    if tl.max((checksum != recorded).to(tl.int32), 0) > 0:
        tl.store(changed_ptr + item, tag)


@jit_for_any_size
def check_sentinels_kernel(
    pieces_ptr: tl.tensor,
    num_layers: tl.tensor,
    sentinels_ptr: tl.tensor,
    sums_stride: tl.tensor,
    owners_ptr: tl.tensor,
    num_blocks: tl.tensor,
    expected_ptr: tl.tensor,
    expected_width: tl.tensor,
    rows_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    table_width: tl.tensor,
    findings_ptr: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    CP_SIZE: tl.constexpr,
    CP_RANK: tl.constexpr,
    CP_INTERLEAVE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """findings[request, CODE] = the least of itself and the codes of the blocks that differ from their sentinels.

    The grid is [requests, splits]. A request's tiles of TILE blocks are dealt to its splits in turn.
    """
    request = tl.program_id(0).to(tl.int64)
    finding_ptr = findings_ptr + request * FINDING_COLUMNS
    row = tl.load(rows_ptr + request)
    first_written = tl.load(finding_ptr + FIRST_WRITTEN).to(tl.int32)
    first_read = first_read_of(first_written, WINDOW, CHUNK)
    if first_read == first_written:
        return

    # As in `Geometry.num_on_rank`.
    period = CP_INTERLEAVE * CP_SIZE
    into_run = tl.maximum(first_written % period - CP_RANK * CP_INTERLEAVE, 0)
    num_old_slots = first_written // period * CP_INTERLEAVE + tl.minimum(into_run, CP_INTERLEAVE)

    span = BLOCK_SIZE * CP_SIZE
    end_index = tl.minimum(tl.cdiv(num_old_slots, BLOCK_SIZE), table_width)
    codes = tl.full([TILE], CLEAN, tl.int64)
    for tile_begin in range(first_read // span + tl.program_id(1) * TILE, end_index, tl.num_programs(1) * TILE):
        block_index = tile_begin + tl.arange(0, TILE)
        is_held = block_index < end_index
        block_id = tl.load(table_ptr + request * table_stride + block_index, mask=is_held, other=NULL_BLOCK)
        block_id = block_id.to(tl.int64)
        exists = (block_id > NULL_BLOCK) & (block_id < num_blocks)
        expected_tag = tl.load(expected_ptr + row * expected_width + block_index, mask=exists, other=NO_TAG)
        is_own = exists & (tl.load(owners_ptr + block_id, mask=exists, other=NO_TAG) == expected_tag)

        offset = tl.minimum(num_old_slots - block_index * BLOCK_SIZE, BLOCK_SIZE) - 1
        sentinel = _sentinels_of_slots(pieces_ptr, num_layers, block_id, offset, is_own)
        recorded = tl.load(sentinels_ptr + block_id * sums_stride + offset, mask=is_own, other=0)
        position = tl.minimum((block_index + 1) * span, first_written) - 1
        code = encode(position, tl.full([], OVERWRITE_RULE, tl.int64), block_id)
        codes = tl.minimum(codes, tl.where(sentinel != recorded, code, CLEAN))

    earliest = tl.min(codes, 0)
    if earliest != CLEAN:
        tl.atomic_min(finding_ptr + CODE, earliest)
