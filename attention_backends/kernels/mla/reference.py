"""Multi-head latent attention over vLLM's blocks, with the key projection absorbed into the query.

A cache is [blocks, block size, latent + rotary size]. The latent is also the value, and all heads share it.
"""

import math

import torch

from attention_backends.kernels.batch import Batch


def attend(
    query: torch.Tensor,
    query_rope: torch.Tensor,
    cache: torch.Tensor,
    batch: Batch,
    out: torch.Tensor,
    lse: torch.Tensor,
    scale: float,
    k_scale: float,
) -> None:
    """Causal attention for queries of [tokens, heads, latent size] and [tokens, heads, rotary size].

    `lse` gets the logarithm of each softmax's denominator, as [tokens, heads].
    """
    block_size = cache.shape[1]
    latent_size = query.shape[2]
    for request, (tokens, seq_len) in enumerate(batch.tokens_and_lengths()):
        block_ids = batch.block_table[request, : math.ceil(seq_len / block_size)]
        context = cache.view(torch.uint8)[block_ids].view(cache.dtype).flatten(0, 1).double() * k_scale
        for token in tokens:
            end = max(seq_len - (tokens[-1] - token), 0)
            keys = context[:end]
            scores = torch.cat([query[token], query_rope[token]], -1).double() @ keys.T * scale
            out[token] = scores.softmax(-1) @ keys[:, :latent_size]
            lse[token] = scores.logsumexp(-1)
