"""GLM-5.3-Flash's indexer, which keeps one key for each pool of a few tokens, and chooses whole pools.

The keys and the gates of a pool that is not yet complete wait in the request's ring: [blocks, 2, ring size, key size].
"""

import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.indexer import cpu


def write(
    cache: torch.Tensor,
    rings: torch.Tensor,
    ring_ids: torch.Tensor,
    keys: torch.Tensor,
    gates: torch.Tensor,
    gate_bias: torch.Tensor,
    batch: Batch,
) -> None:
    """Stores the key of each pool that these tokens complete: the mean of its tokens', by a softmax of their gates.

    keys, gates  [tokens, key size]
    gate_bias    [pool size, key size]
    """
    pool_size = len(gate_bias)
    pools_in_block = cache.shape[1]
    ring_size = rings.shape[2]
    ring_ids = ring_ids.clamp(0, len(rings) - 1)  # A wild id is for the guard to report.
    both = torch.stack([keys, gates]).to(rings.dtype)
    for request, (tokens, seq_len) in enumerate(batch.tokens_and_lengths()):
        ring = rings[ring_ids[request]]
        first_pool, num_waiting = divmod(seq_len - len(tokens), pool_size)
        positions = torch.arange(first_pool * pool_size, seq_len)
        recent = torch.cat([ring[:, positions[:num_waiting] % ring_size], both[:, tokens.start : tokens.stop]], 1)
        ring[:, positions[-ring_size:] % ring_size] = recent[:, -ring_size:]

        pools = torch.arange(first_pool, seq_len // pool_size)
        pool_keys, pool_gates = recent[:, : len(pools) * pool_size].float().unflatten(1, (len(pools), pool_size))
        block_ids = batch.block_table[request, pools // pools_in_block]
        slots = block_ids * pools_in_block + pools % pools_in_block
        cpu.write(cache, ((pool_gates + gate_bias).softmax(1) * pool_keys).sum(1), slots)


def choose(
    query: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    batch: Batch,
    pool_size: int,
    top_k: int,
    chosen: torch.Tensor,
) -> None:
    """Fills each token's row with the `top_k` positions of its best pools and those of its open pool, then -1."""
    pools = torch.empty(len(query), top_k // pool_size, dtype=torch.int64)
    cpu.choose(query, weights, cache, batch, pools, pool_size)
    lengths = torch.cat([torch.arange(end - len(tokens), end) + 1 for tokens, end in batch.tokens_and_lengths()])
    offsets = torch.arange(pool_size)
    in_pools = (pools[..., None] * pool_size + offsets).flatten(1).clamp(min=-1)
    tail = (lengths // pool_size * pool_size)[:, None] + offsets[:-1]
    positions = torch.cat([in_pools, torch.where(tail < lengths[:, None], tail, -1)], 1)
    chosen[: len(query)] = -1
    chosen[: len(query), : positions.shape[1]] = positions.sort(descending=True).values
