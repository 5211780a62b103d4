"""Checksums of full pages, as plain tensor code.

A page's digest is its label, plus each of its 32-bit words times a key that no other word of the page has. The products
are exact in 64 bits, so a change within one word, or an exchange of two, always changes it.

A group's first piece is the page's stamps, which count without their owner's tag. So wherever a page is copied, its
digest also says that each slot was written for its position and token.
"""

import ctypes
import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch

from attention_backends.guard.tags.reference import CORRUPT

UNSEALED = 0
SEED = 0x5851F42D4C957F2D  # Or a page of zeros would count as unsealed.
KEY = 0x9E3779B1
GROUP_BITS = 0xFF  # Of a label. The others say what the page holds, and a negative label is skipped.
PIECE = 8192  # The most words that one program reads.


def _runs(page: torch.Tensor) -> Iterator[tuple[int, int]]:
    """The address and the length of each unbroken run of a page's bytes."""
    length, outer = 1, []
    for stride, size in sorted(zip(page.stride(), page.shape, strict=True)):
        if stride == length:
            length *= size
        elif size > 1:
            outer.append(range(0, size * stride, stride))
    for offsets in itertools.product(*outer):
        yield page.data_ptr() + sum(offsets) * page.element_size(), length * page.element_size()


def pieces_of(layers: Mapping[int, Sequence[torch.Tensor]]) -> torch.Tensor:
    """Where pages lie, given each cache group's stamps and layers as views whose first dimension is the page.

    int64 [groups, pieces, 3]: a piece's address in page 0, the bytes from page to page, and its words (0 for padding).
    """
    groups: list[list[tuple[int, int, int]]] = [[] for _ in range(max(layers) + 1)]
    for group, views in layers.items():
        for view in views:
            stride = view.stride(0) * view.element_size()
            for address, size in _runs(view[0]):
                if (address | stride | size) % 4:
                    raise ValueError(
                        'Checksums need pages of whole 32-bit words; set the snug option "checksums" false.'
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


def _digest(pieces: torch.Tensor, page: int, tag: int) -> torch.Tensor:
    total = torch.tensor(SEED)
    for piece, (address, stride, count) in enumerate(pieces.tolist()):
        total += keyed_sum(address + page * stride, count, piece * PIECE + 1, 0 if piece else tag)
    return total


def attest(pieces: torch.Tensor, owners: torch.Tensor, digests: torch.Tensor, work: torch.Tensor) -> None:
    """Seal each page that has no digest. Mark one that differs from its digest as corrupt, in place of its owner.

    `work` is int64 [4 * n]: n pages, then their labels, then zeros for a kernel's own use.
    """
    pages, labels, _, _ = work.view(4, -1).tolist()
    for page, label in zip(pages, labels, strict=True):
        if label >= 0:
            digest = _digest(pieces[label & GROUP_BITS], page, int(owners[page])) + label
            if digests[page] == UNSEALED:
                digests[page] = digest
            elif digests[page] != digest:
                owners[page] = CORRUPT
