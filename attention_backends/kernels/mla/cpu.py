"""MLA on the CPU's grouped-query kernel, as one key head whose value is the start of its key."""

import math

import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.gqa import cpu as gqa


def write(cache: torch.Tensor, latent: torch.Tensor, rope: torch.Tensor, slots: torch.Tensor, k_scale: float) -> None:
    """Stores each token's latent and rotary part, divided by the scale. A negative slot is padding."""
    gqa.write(cache[:, None], latent, rope, slots, k_scale, k_scale)


def attend(
    query: torch.Tensor, cache: torch.Tensor, batch: Batch, out: torch.Tensor, scale: float, k_scale: float
) -> None:
    """As the reference, with the query's two parts joined."""
    # A task takes one key head. The cache poses as several, so that even one request's heads fill the cores.
    kv_heads = math.gcd(query.shape[1], torch.get_num_threads())
    gqa.attend(query, cache[:, None].expand(-1, kv_heads, -1, -1), batch, out, scale, k_scale, k_scale)


def attend_sparse(
    query: torch.Tensor,
    cache: torch.Tensor,
    batch: Batch,
    chosen: torch.Tensor,
    out: torch.Tensor,
    scale: float,
    k_scale: float,
) -> None:
    """As `attend`, but a token sees only the positions in its row of `chosen`. A short row is padded with -1.

    The dense kernel serves this if each token is a request of its own, and each slot a block of its own.
    """
    num_blocks, block_size, slot_size = cache.shape
    block_stride, slot_stride, _ = cache.stride()
    unit = math.gcd(block_stride, slot_stride)  # Every slot begins at a multiple of this, which is its id.
    last_id = ((num_blocks - 1) * block_stride + (block_size - 1) * slot_stride) // unit
    slots_as_blocks = cache.as_strided((last_id + 1, 1, slot_size), (unit, 0, 1))

    request_of_token = torch.repeat_interleave(batch.query_start_loc.diff())
    positions = chosen.clamp(min=0)
    block_ids = batch.block_table[request_of_token[:, None], positions // block_size].long()
    tokens_as_requests = Batch(
        query_start_loc=torch.arange(len(chosen) + 1, dtype=torch.int32),
        seq_lens=(chosen >= 0).sum(1, dtype=torch.int32),
        block_table=(block_ids * block_stride + positions % block_size * slot_stride) // unit,
    )
    attend(query, slots_as_blocks, tokens_as_requests, out, scale, k_scale)
