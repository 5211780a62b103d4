"""Checksums in Triton, in one launch: a program sums one piece of a block, and the last to finish judges the block."""

import torch
import triton
import triton.language as tl

from attention_backends.guard.checksums.reference import GROUP_BITS, KEY, PIECE, SEED, UNSEALED
from attention_backends.guard.tags.reference import CORRUPT

_KEY, _PIECE, _SEED, _UNSEALED, _CORRUPT = map(tl.constexpr, (KEY, PIECE, SEED, UNSEALED, CORRUPT))
_GROUP_BITS, _TILE = map(tl.constexpr, (GROUP_BITS, 2048))


@triton.jit
def keyed_sum(address: tl.tensor, count: tl.tensor, first: tl.tensor, tag: tl.tensor) -> tl.tensor:
    words, sums = address.to(tl.pointer_type(tl.uint32)), tl.zeros([_TILE], tl.uint64)
    for start in range(0, count, _TILE):
        at = start + tl.arange(0, _TILE)
        key = (first + at).to(tl.uint32) * tl.full([], _KEY, tl.uint32)
        word = tl.where(at < count, tl.load(words + at, mask=at < count, other=0) ^ tag, 0)
        sums += word.to(tl.uint64) * (key ^ key >> 15).to(tl.uint64)
    return tl.sum(sums, 0).to(tl.int64)


@triton.jit(do_not_specialize_on_alignment=["pieces", "owners", "checksums", "work"])
def seal_or_verify_kernel(pieces: tl.tensor, owners: tl.tensor, checksums: tl.tensor, work: tl.tensor) -> None:
    item, items, piece, width = tl.program_id(0), tl.num_programs(0), tl.program_id(1), tl.num_programs(1)
    block, label = tl.load(work + item), tl.load(work + items + item)
    if label < 0:
        return
    entry = pieces + ((label & _GROUP_BITS) * width + piece) * 3
    address, count = tl.load(entry) + block * tl.load(entry + 1), tl.load(entry + 2).to(tl.int32)
    tag = tl.load(owners + block, mask=piece == 0, other=0).to(tl.uint32)
    tl.atomic_add(work + 2 * items + item, keyed_sum(address, count, piece * _PIECE + 1, tag))
    if tl.atomic_add(work + 3 * items + item, 1) == width - 1:
        # A block may be listed twice. Both then seal it with the same checksum, in one word.
        checksum, sealed = tl.atomic_add(work + 2 * items + item, 0) + _SEED + label, tl.load(checksums + block)
        if sealed == _UNSEALED:
            tl.store(checksums + block, checksum)
        elif sealed != checksum:
            tl.store(owners + block, _CORRUPT)


def seal_or_verify(pieces: torch.Tensor, owners: torch.Tensor, checksums: torch.Tensor, work: torch.Tensor) -> None:
    seal_or_verify_kernel[len(work) // 4, pieces.shape[1]](pieces, owners, checksums, work)
