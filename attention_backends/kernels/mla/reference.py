"""Multi-head latent attention over vLLM's blocks, with the key projection absorbed into the query.

A cache is [blocks, block size, latent + rotary size]. The latent is also the value, and all heads share it.
"""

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
    starts, block_size = batch.query_start_loc.tolist(), cache.shape[1]
    for request, length in enumerate(batch.seq_lens.tolist()):
        blocks = batch.block_table[request, : -(-length // block_size)]
        rows = cache.view(torch.uint8)[blocks].view(cache.dtype).flatten(0, 1).double() * k_scale
        for token in range(starts[request], starts[request + 1]):
            seen = rows[: max(length - (starts[request + 1] - 1 - token), 0)]
            scores = torch.cat([query[token], query_rope[token]], -1).double() @ seen.T * scale
            out[token], lse[token] = scores.softmax(-1) @ seen[:, : query.shape[2]], scores.logsumexp(-1)
