"""Checksums in Triton, in one launch. layout.py has the formula and the shapes."""

import torch
import triton
import triton.language as tl

from attention_backends.guard import records
from attention_backends.guard.checksums import layout
from attention_backends.guard.checksums.layout import Piece, Work

# A Triton kernel can read a global only if it is a constexpr.
SEED = tl.constexpr(layout.SEED)
KEY_MULTIPLIER = tl.constexpr(layout.KEY_MULTIPLIER)
KEY_SHIFT = tl.constexpr(layout.KEY_SHIFT)
GROUP_MASK = tl.constexpr(layout.GROUP_MASK)
NOT_FULL = tl.constexpr(layout.NOT_FULL)
PIECE_WORDS = tl.constexpr(layout.PIECE_WORDS)
STAMPS_PIECE = tl.constexpr(layout.STAMPS_PIECE)
UNSEALED = tl.constexpr(records.UNSEALED)
CORRUPT = tl.constexpr(records.CORRUPT)

PIECE_COLUMNS = tl.constexpr(len(Piece._fields))
ADDRESS = tl.constexpr(Piece._fields.index("address"))
STRIDE = tl.constexpr(Piece._fields.index("stride"))
NUM_WORDS = tl.constexpr(Piece._fields.index("num_words"))

TILE = tl.constexpr(2048)  # The words that a program reads at once.

_POINTERS = ["pieces_ptr", "owners_ptr", "checksums_ptr", "block_ids_ptr", "labels_ptr", "sums_ptr", "pieces_done_ptr"]


@triton.jit
def keyed_sum(address: tl.tensor, count: tl.tensor, first: tl.tensor, tag: tl.tensor) -> tl.tensor:
    """The sum of (word[i] XOR tag) * key(first + i), over the `count` words at `address`."""
    words_ptr = address.to(tl.pointer_type(tl.uint32))
    sums = tl.zeros([TILE], tl.uint64)
    for tile_begin in range(0, count, TILE):
        i = tile_begin + tl.arange(0, TILE)
        key = (first + i).to(tl.uint32) * tl.full([], KEY_MULTIPLIER, tl.uint32)
        word = tl.load(words_ptr + i, mask=i < count, other=0)
        word = tl.where(i < count, word ^ tag, 0)
        sums += word.to(tl.uint64) * (key ^ (key >> KEY_SHIFT)).to(tl.uint64)
    return tl.sum(sums, 0).to(tl.int64)


@triton.jit(do_not_specialize_on_alignment=_POINTERS)
def seal_or_verify_kernel(
    pieces_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    checksums_ptr: tl.tensor,
    block_ids_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    pieces_done_ptr: tl.tensor,
) -> None:
    """checksum = SEED + label + the sums of the block's pieces.

    The grid is [items, pieces]. A program sums one piece, and the last of a block's to finish judges the block.
    """
    item = tl.program_id(0)
    piece = tl.program_id(1)
    num_pieces = tl.num_programs(1)
    block_id = tl.load(block_ids_ptr + item)
    label = tl.load(labels_ptr + item)
    if label == NOT_FULL:
        return

    piece_ptr = pieces_ptr + ((label & GROUP_MASK) * num_pieces + piece) * PIECE_COLUMNS
    address = tl.load(piece_ptr + ADDRESS) + block_id * tl.load(piece_ptr + STRIDE)
    num_words = tl.load(piece_ptr + NUM_WORDS).to(tl.int32)
    tag = tl.load(owners_ptr + block_id, mask=piece == STAMPS_PIECE, other=0).to(tl.uint32)
    tl.atomic_add(sums_ptr + item, keyed_sum(address, num_words, piece * PIECE_WORDS + 1, tag))

    done_before = tl.atomic_add(pieces_done_ptr + item, 1)
    if done_before == num_pieces - 1:
        checksum = tl.atomic_add(sums_ptr + item, 0) + SEED + label  # An atomic read sees the other programs' sums.
        sealed = tl.load(checksums_ptr + block_id)
        if sealed == UNSEALED:
            tl.store(checksums_ptr + block_id, checksum)  # If the block is listed twice, both store the same word.
        elif sealed != checksum:
            tl.store(owners_ptr + block_id, CORRUPT)


def seal_or_verify(pieces: torch.Tensor, owners: torch.Tensor, checksums: torch.Tensor, work: Work) -> None:
    grid = len(work.block_ids), pieces.shape[1]
    seal_or_verify_kernel[grid](pieces, owners, checksums, work.block_ids, work.labels, work.sums, work.pieces_done)
