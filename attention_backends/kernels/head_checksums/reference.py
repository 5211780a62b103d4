"""The checksums of heads, in plain torch."""

import torch

from attention_backends.guard.checksums.reference import keyed_sum
from attention_backends.kernels.head_checksums.runs import Run


def sum_heads(runs: torch.Tensor, block_ids: torch.Tensor, sums: torch.Tensor) -> None:
    """sums[i, run.lane] += the keyed sum of the run's words in block block_ids[i], for every run.

    runs: the table of `runs_of`.
    block_ids: int64 [n].
    sums: int64 [n, lanes].
    """
    for i, block_id in enumerate(block_ids.tolist()):
        for run in map(Run._make, runs.tolist()):
            address = run.address + block_id * run.block_stride
            sums[i, run.lane] += keyed_sum(address, run.num_words, run.first_key)
