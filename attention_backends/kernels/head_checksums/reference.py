"""Digests of the pages in a handoff, as plain tensor code.

The sum is that of a checksum. Here its keys depend on a layer's name alone, and each head is summed apart, so pools
of any tensor or pipeline parallel size get the same digests from the same bytes.
"""

import zlib
from collections.abc import Mapping, Sequence

import torch

from attention_backends.guard.checksums.reference import keyed_sum


def runs_of(layers: Mapping[str, tuple[torch.Tensor, Sequence[int]]]) -> torch.Tensor:
    """Where heads lie, given each layer's cache as [pages, heads, slots, row] and the column of each of its heads.

    int64 [runs, 5]: a head's address in page 0, the bytes from page to page, its words, its first key and its column.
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


def digest(runs: torch.Tensor, pages: torch.Tensor, sums: torch.Tensor) -> None:
    """Adds to `sums`, which is int64 [pages, columns]."""
    for item, page in enumerate(pages.tolist()):
        for address, stride, count, first, column in runs.tolist():
            sums[item, column] += keyed_sum(address + page * stride, count, first, 0)
