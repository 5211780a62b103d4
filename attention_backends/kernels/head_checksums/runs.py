"""Where the heads of a cache lie in memory."""

import zlib
from collections.abc import Mapping, Sequence

import torch


def runs_of(layers: Mapping[str, tuple[torch.Tensor, Sequence[int]]]) -> torch.Tensor:
    """Where heads lie, given each layer's cache as [blocks, heads, slots, row] and the column of each of its heads.

    int64 [runs, 5]: a head's address in block 0, the bytes from block to block, its words, its first key and its column.
    """
    return torch.tensor(
        [
            (
                head.data_ptr(),
                cache.stride(0) * cache.itemsize,
                head.nbytes // 4,
                zlib.crc32(name.encode()) // 4 + 1,
                at,
            )
            for name, (cache, columns) in layers.items()
            for head, at in zip(cache[0], columns, strict=True)
        ]
    )
