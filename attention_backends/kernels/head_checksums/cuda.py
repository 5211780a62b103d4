"""The checksums of heads in Triton, in one launch for all layers."""

import torch
import triton
import triton.language as tl

from attention_backends.guard.checksums.cuda_kernels import key_of
from attention_backends.kernels.head_checksums.runs import (
    ADDRESS,
    BLOCK_STRIDE,
    FIRST_KEY,
    LANE,
    NUM_COLUMNS,
    NUM_WORDS,
)

_NUM_COLUMNS = tl.constexpr(NUM_COLUMNS)
_ADDRESS = tl.constexpr(ADDRESS)
_BLOCK_STRIDE = tl.constexpr(BLOCK_STRIDE)
_NUM_WORDS = tl.constexpr(NUM_WORDS)
_FIRST_KEY = tl.constexpr(FIRST_KEY)
_LANE = tl.constexpr(LANE)
_TILE = tl.constexpr(2048)  # The words that a program reads at once.


@triton.jit(do_not_specialize_on_alignment=["runs_ptr", "block_ids_ptr", "sums_ptr"])
def sum_heads_kernel(
    runs_ptr: tl.tensor, block_ids_ptr: tl.tensor, sums_ptr: tl.tensor, NUM_LANES: tl.constexpr
) -> None:
    """sums[i, run.lane] += the keyed sum of the run's words in block block_ids[i]. The grid is [n, runs].

    runs: int64 [runs, NUM_COLUMNS].
    block_ids: int64 [n].
    sums: int64 [n, NUM_LANES].
    """
    i = tl.program_id(0)
    run_ptr = runs_ptr + tl.program_id(1) * _NUM_COLUMNS
    first_address = tl.load(run_ptr + _ADDRESS)
    block_id = tl.load(block_ids_ptr + i)
    address = first_address + block_id * tl.load(run_ptr + _BLOCK_STRIDE)
    num_words = tl.load(run_ptr + _NUM_WORDS).to(tl.int32)
    first_key = tl.load(run_ptr + _FIRST_KEY).to(tl.int32)
    words_ptr = address.to(tl.pointer_type(tl.uint32))
    terms = tl.zeros([_TILE], tl.uint64)
    for tile_begin in range(0, num_words, _TILE):
        word = tile_begin + tl.arange(0, _TILE)
        terms += tl.load(words_ptr + word, mask=word < num_words, other=0).to(tl.uint64) * key_of(first_key + word)
    total = tl.sum(terms, 0).to(tl.int64)
    tl.atomic_add(sums_ptr + i * NUM_LANES + tl.load(run_ptr + _LANE), total)


def sum_heads(runs: torch.Tensor, block_ids: torch.Tensor, sums: torch.Tensor) -> None:
    """As the reference's `sum_heads`."""
    grid = (len(block_ids), len(runs))
    sum_heads_kernel[grid](runs, block_ids, sums, NUM_LANES=sums.shape[1])
