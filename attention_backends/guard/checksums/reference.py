"""Checksums of full blocks, as plain tensor code.

A block's checksum is its label, plus each of its 32-bit words times a key that no other word of the block has. The products
are exact in 64 bits, so a change within one word, or an exchange of two, always changes it.

A group's first piece is the block's stamps, which count without their owner's tag. So wherever a block is copied, its
checksum also says that each slot was written for its position and token.
"""

import ctypes
import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch

from attention_backends.guard.tags.reference import CORRUPT

UNSEALED = 0
SEED = 0x5851F42D4C957F2D  # Or a block of zeros would count as unsealed.
KEY = 0x9E3779B1
GROUP_BITS = 0xFF  # Of a label. The others say what the block holds, and a negative label is skipped.
PIECE = 8192  # The most words that one program reads.


def _runs(block: torch.Tensor) -> Iterator[tuple[int, int]]:
    """The address and the length of each unbroken run of a block's bytes."""
    length, outer = 1, []
    for stride, size in sorted(zip(block.stride(), block.shape, strict=True)):
        if stride == length:
            length *= size
        elif size > 1:
            outer.append(range(0, size * stride, stride))
    for offsets in itertools.product(*outer):
        yield block.data_ptr() + sum(offsets) * block.element_size(), length * block.element_size()


def pieces_of(layers: Mapping[int, Sequence[torch.Tensor]]) -> torch.Tensor:
    """Where blocks lie, given each cache group's stamps and layers as views whose first dimension is the block.

    int64 [groups, pieces, 3]: a piece's address in block 0, the bytes from block to block, and its words (0 for padding).
    """
    groups: list[list[tuple[int, int, int]]] = [[] for _ in range(max(layers) + 1)]
    for group, views in layers.items():
        for view in views:
            stride = view.stride(0) * view.element_size()
            for address, size in _runs(view[0]):
                if (address | stride | size) % 4:
                    raise ValueError(
                        'Checksums need blocks of whole 32-bit words; set the snug option "checksums" false.'
                    )
                groups[group] += [
                    (address + at, stride, min((size - at) // 4, PIECE)) for at in range(0, size, 4 * PIECE)
                ]
    most = max(1, *map(len, groups))
    return torch.tensor([pieces + [(0, 0, 0)] * (most - len(pieces)) for pieces in groups])


def keyed_sum(address: int, count: int, first: int, tag: int) -> torch.Tensor:
    """Of `count` words, each without the tag, whose keys are numbered from `first`."""
    words = torch.tensor(list((ctypes.c_uint32 * count).from_address(address)), dtype=torch.int64)
    keys = (first + torch.arange(count)) * KEY & 0xFFFFFFFF
    return ((words ^ tag & 0xFFFFFFFF) * (keys ^ keys >> 15)).sum()


def _checksum(pieces: torch.Tensor, block: int, tag: int) -> torch.Tensor:
    total = torch.tensor(SEED)
    for piece, (address, stride, count) in enumerate(pieces.tolist()):
        total += keyed_sum(address + block * stride, count, piece * PIECE + 1, 0 if piece else tag)
    return total


def seal_or_verify(pieces: torch.Tensor, owners: torch.Tensor, checksums: torch.Tensor, work: torch.Tensor) -> None:
    """Seal each block that has no checksum. Mark one that differs from its checksum as corrupt, in place of its owner.

    `work` is int64 [4 * n]: n blocks, then their labels, then zeros for a kernel's own use.
    """
    blocks, labels, _, _ = work.view(4, -1).tolist()
    for block, label in zip(blocks, labels, strict=True):
        if label >= 0:
            checksum = _checksum(pieces[label & GROUP_BITS], block, int(owners[block])) + label
            if checksums[block] == UNSEALED:
                checksums[block] = checksum
            elif checksums[block] != checksum:
                owners[block] = CORRUPT
