"""Checksums of the blocks in a handoff, as plain tensor code.

The sum is that of a checksum. Here its keys depend on a layer's name alone, and each head is summed apart, so pools
of any tensor or pipeline parallel size get the same checksums from the same bytes.
"""

import torch

from attention_backends.guard.checksums.reference import keyed_sum


def sum_heads(runs: torch.Tensor, blocks: torch.Tensor, sums: torch.Tensor) -> None:
    """Adds to `sums`, which is int64 [blocks, columns]."""
    for item, block in enumerate(blocks.tolist()):
        for address, stride, count, first, column in runs.tolist():
            sums[item, column] += keyed_sum(address + block * stride, count, first, 0)
