"""Checksums on the CPU. layout.py has the formula and the shapes."""

import numba
import numpy as np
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
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.vectors import Array


@v.serial
def keyed_sum(address: int, count: int, first: int, tag: int) -> np.int64:
    """The sum of (word[i] XOR tag) * key(first + i). With these casts, LLVM makes a loop of widening multiplies."""
    words = numba.carray(v.pointer_to(address), count, np.uint32)
    total = np.uint64(0)
    for i in range(count):
        word = np.uint32(words[i] ^ np.uint32(tag))
        key = np.uint32((first + i) * KEY_MULTIPLIER)
        total += np.uint64(word) * np.uint64(np.uint32(key ^ (key >> KEY_SHIFT)))
    return np.int64(total)


@v.serial
def _piece_sum(pieces: Array, owners: Array, block_id: int, label: int, piece: int) -> np.int64:
    if label == NOT_FULL:
        return np.int64(0)
    address, stride, num_words = pieces[label & GROUP_MASK, piece]
    tag = owners[block_id] if piece == STAMPS_PIECE else 0
    return keyed_sum(address + block_id * stride, num_words, piece * PIECE_WORDS + 1, tag)


@v.threaded
def _seal_or_verify(pieces: Array, owners: Array, checksums: Array, block_ids: Array, labels: Array) -> None:
    """checksum = SEED + label + the sums of the block's pieces. A task sums one piece of one block."""
    num_items = len(block_ids)
    num_pieces = pieces.shape[1]
    sums = np.empty((num_items, num_pieces), np.int64)
    for task in numba.prange(num_items * num_pieces):
        item = np.int64(task) // num_pieces
        piece = np.int64(task) % num_pieces
        sums[item, piece] = _piece_sum(pieces, owners, block_ids[item], labels[item], piece)

    for item in range(num_items):
        if labels[item] == NOT_FULL:
            continue
        checksum = SEED + labels[item]
        for piece in range(num_pieces):
            checksum += sums[item, piece]
        block_id = block_ids[item]
        if checksums[block_id] == UNSEALED:
            checksums[block_id] = checksum
        elif checksums[block_id] != checksum:
            owners[block_id] = CORRUPT


def seal_or_verify(pieces: torch.Tensor, owners: torch.Tensor, checksums: torch.Tensor, work: Work) -> None:
    _seal_or_verify(pieces.numpy(), owners.numpy(), checksums.numpy(), work.block_ids.numpy(), work.labels.numpy())
