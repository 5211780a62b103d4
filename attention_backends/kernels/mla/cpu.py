"""MLA on the CPU's grouped-query kernel, as one key head whose value is the start of its key."""

import math

import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.gqa import cpu as gqa


def write(cache: torch.Tensor, latent: torch.Tensor, rope: torch.Tensor, slots: torch.Tensor, k_scale: float) -> None:
    gqa.write(cache[:, None], latent, rope, slots, k_scale, k_scale)


def attend(
    query: torch.Tensor, cache: torch.Tensor, batch: Batch, out: torch.Tensor, scale: float, k_scale: float
) -> None:
    """As the reference, with the query's two parts joined."""
    shares = math.gcd(query.shape[1], torch.get_num_threads())  # So that one request's heads fill the cores.
    gqa.attend(query, cache[:, None].expand(-1, shares, -1, -1), batch, out, scale, k_scale, k_scale)


def attend_sparse(
    query: torch.Tensor,
    cache: torch.Tensor,
    batch: Batch,
    chosen: torch.Tensor,
    out: torch.Tensor,
    scale: float,
    k_scale: float,
) -> None:
    """A token sees only its row of `chosen` positions, which ends with any -1.

    Each token becomes a request, and each slot a block.
    """
    (blocks, block_size, row), (block_stride, slot_stride, _) = cache.shape, cache.stride()
    unit = math.gcd(block_stride, slot_stride)
    last = ((blocks - 1) * block_stride + (block_size - 1) * slot_stride) // unit
    requests, positions = torch.repeat_interleave(batch.query_start_loc.diff())[:, None], chosen.clamp(min=0)
    block = batch.block_table[requests, positions // block_size].long()
    slots = (block * block_stride + positions % block_size * slot_stride) // unit
    tokens = Batch(torch.arange(len(chosen) + 1, dtype=torch.int32), (chosen >= 0).sum(1, dtype=torch.int32), slots)
    attend(query, cache.as_strided((last + 1, 1, row), (unit, 0, 1)), tokens, out, scale, k_scale)
