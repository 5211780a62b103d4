"""The table that tells the kernels where the heads of a cache lie in memory: int64 [runs, NUM_COLUMNS]."""

import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

_WORD_BYTES = 4


class Run(NamedTuple):
    """A row of the table: one head of one layer, which is an unbroken run of bytes in each block."""

    address: int  # In block 0.
    block_stride: int  # In bytes.
    num_words: int  # Of 32 bits.
    first_key: int  # The number of the first word's key, from 1 to 2^30. The next words count on from it.
    lane: int  # Which of a block's checksums this run adds to.


# The kernels find a field by its column.
NUM_COLUMNS = len(Run._fields)
ADDRESS, BLOCK_STRIDE, NUM_WORDS, FIRST_KEY, LANE = range(NUM_COLUMNS)


def runs_of(caches: Mapping[str, torch.Tensor], lanes: Mapping[str, Sequence[int]]) -> torch.Tensor:
    """By a layer's name, `caches` has its [blocks, heads, slots, row], and `lanes` has each head's lane."""
    runs = []
    for name, cache in caches.items():
        # The kernels number the keys in int32, so the hash of the name is cut to 30 bits.
        first_key = (zlib.crc32(name.encode()) >> 2) + 1
        for head, lane in zip(cache[0], lanes[name], strict=True):
            run = Run(
                address=head.data_ptr(),
                block_stride=cache.stride(0) * cache.itemsize,
                num_words=head.nbytes // _WORD_BYTES,
                first_key=first_key,
                lane=lane,
            )
            runs.append(run)
    return torch.tensor(runs)
