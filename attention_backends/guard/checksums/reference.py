"""Checksums of full blocks, in plain torch. layout.py has the formula."""

import ctypes

import torch

from attention_backends.guard.checksums.layout import (
    GROUP_MASK,
    KEY_MULTIPLIER,
    KEY_SHIFT,
    NOT_FULL,
    PIECE_WORDS,
    SEED,
    STAMPS_PIECE,
    Work,
)
from attention_backends.guard.records import CORRUPT, UNSEALED

_WORD_MASK = 2**32 - 1


def keyed_sum(address: int, count: int, first: int, tag: int) -> torch.Tensor:
    """The sum of (word[i] XOR tag) * key(first + i), over the `count` words at `address`."""
    words = torch.tensor(list((ctypes.c_uint32 * count).from_address(address)), dtype=torch.int64)
    keys = ((first + torch.arange(count)) * KEY_MULTIPLIER) & _WORD_MASK
    keys ^= keys >> KEY_SHIFT
    return ((words ^ (tag & _WORD_MASK)) * keys).sum()


def _checksum(pieces: torch.Tensor, block_id: int, label: int, owner: int) -> torch.Tensor:
    total = torch.tensor(SEED) + label
    for piece, (address, stride, num_words) in enumerate(pieces[label & GROUP_MASK].tolist()):
        tag = owner if piece == STAMPS_PIECE else 0
        total += keyed_sum(address + block_id * stride, num_words, piece * PIECE_WORDS + 1, tag)
    return total


def seal_or_verify(pieces: torch.Tensor, owners: torch.Tensor, checksums: torch.Tensor, work: Work) -> None:
    """Seals each block that has no checksum yet. One that differs from its checksum gets CORRUPT as its owner.

    The check of tags then reports that to each request that reads the block.
    """
    for block_id, label in zip(work.block_ids.tolist(), work.labels.tolist(), strict=True):
        if label == NOT_FULL:
            continue
        checksum = _checksum(pieces, block_id, label, int(owners[block_id]))
        if checksums[block_id] == UNSEALED:
            checksums[block_id] = checksum
        elif checksums[block_id] != checksum:
            owners[block_id] = CORRUPT
