"""Checksums on the CPU, in a loop that LLVM turns into widening multiplies."""

import numba
import numpy as np
import torch

from attention_backends.guard.checksums.reference import GROUP_BITS, KEY, PIECE, SEED, UNSEALED
from attention_backends.guard.tags.reference import CORRUPT
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.vectors import Array


@v.serial
def keyed_sum(address: int, count: int, first: int, tag: int) -> np.int64:
    words, total = numba.carray(v.pointer_to(address), count, np.uint32), np.uint64(0)
    for i in range(count):
        key = np.uint32((first + i) * KEY)
        total += np.uint64(np.uint32(words[i] ^ np.uint32(tag))) * np.uint64(np.uint32(key ^ key >> 15))
    return np.int64(total)


@v.serial
def _piece_sum(pieces: Array, owners: Array, label: int, piece: int, block: int) -> np.int64:
    if label < 0:
        return np.int64(0)
    address, stride, count = pieces[label & GROUP_BITS, piece]
    return keyed_sum(address + block * stride, count, piece * PIECE + 1, 0 if piece else owners[block])


@v.threaded
def _seal_or_verify(pieces: Array, owners: Array, checksums: Array, work: Array) -> None:
    count, width = len(work) // 4, pieces.shape[1]
    sums = np.empty((count, width), np.int64)
    for task in numba.prange(count * width):
        item, piece = np.int64(task) // width, np.int64(task) % width
        sums[item, piece] = _piece_sum(pieces, owners, work[count + item], piece, work[item])
    for item in range(count):
        if work[count + item] >= 0:
            block, checksum = work[item], SEED + work[count + item]
            for piece in range(width):
                checksum += sums[item, piece]
            if checksums[block] == UNSEALED:
                checksums[block] = checksum
            elif checksums[block] != checksum:
                owners[block] = CORRUPT


def seal_or_verify(pieces: torch.Tensor, owners: torch.Tensor, checksums: torch.Tensor, work: torch.Tensor) -> None:
    _seal_or_verify(pieces.numpy(), owners.numpy(), checksums.numpy(), work.numpy())
