"""Checksums in Triton, in one launch for all layers: a program sums one head of one block."""

import torch
import triton
import triton.language as tl

from attention_backends.guard.checksums.cuda import keyed_sum


@triton.jit(do_not_specialize_on_alignment=["runs", "blocks", "sums"])
def sum_heads_kernel(runs: tl.tensor, blocks: tl.tensor, sums: tl.tensor, COLUMNS: tl.constexpr) -> None:
    item, run = tl.program_id(0), runs + tl.program_id(1) * 5
    address = tl.load(run) + tl.load(blocks + item) * tl.load(run + 1)
    total = keyed_sum(address, tl.load(run + 2).to(tl.int32), tl.load(run + 3).to(tl.int32), 0)
    tl.atomic_add(sums + item * COLUMNS + tl.load(run + 4), total)


def sum_heads(runs: torch.Tensor, blocks: torch.Tensor, sums: torch.Tensor) -> None:
    sum_heads_kernel[len(blocks), len(runs)](runs, blocks, sums, sums.shape[1])
