"""The checksums of heads on the CPU, where a thread takes whole blocks."""

import numba
import torch

from attention_backends.guard.checksums.cpu import keyed_sum
from attention_backends.kernels.head_checksums.runs import ADDRESS, BLOCK_STRIDE, FIRST_KEY, LANE, NUM_WORDS
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.vectors import Array


@v.threaded
def _sum_heads(runs: Array, block_ids: Array, sums: Array) -> None:
    """sums[i, run.lane] += the keyed sum of the run's words in block block_ids[i], for every run.

    runs: int64 [runs, NUM_COLUMNS].
    block_ids: int64 [n].
    sums: int64 [n, lanes].
    """
    for i in numba.prange(len(block_ids)):
        for run_index in range(len(runs)):
            run = runs[run_index]
            address = run[ADDRESS] + block_ids[i] * run[BLOCK_STRIDE]
            sums[i, run[LANE]] += keyed_sum(address, run[NUM_WORDS], run[FIRST_KEY])


def sum_heads(runs: torch.Tensor, block_ids: torch.Tensor, sums: torch.Tensor) -> None:
    """As the reference's `sum_heads`."""
    _sum_heads(runs.numpy(), block_ids.numpy(), sums.numpy())
