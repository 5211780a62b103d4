"""Sparse MLA's indexer, which picks the positions that each token attends to.

A cache is uint8 [blocks, block size, key size + 4]. As on CUDA, a block holds all its FP8 keys and then their float32
scales, which are powers of two.
"""

import math

import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.e4m3 import FP8_MAX

_SCALE_BYTES = 4
_SCORES_AT_A_TIME = 1 << 24  # Over tokens, heads and positions. It bounds the memory that a long prompt takes.


def _codes_and_scales(cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of uint8 [blocks, block size, key size] and float32 [blocks, block size]."""
    _, block_size, slot_bytes = cache.shape
    key_size = slot_bytes - _SCALE_BYTES
    codes, scales = cache.flatten(1).tensor_split([block_size * key_size], 1)
    return codes.unflatten(1, (block_size, key_size)), scales.view(torch.float32)


def write(cache: torch.Tensor, keys: torch.Tensor, slots: torch.Tensor) -> None:
    """Stores [tokens, key size] keys, each with a scale of its own. A negative slot is padding."""
    num_blocks, block_size, _ = cache.shape
    codes, scales = _codes_and_scales(cache)
    is_real = (slots >= 0) & (slots < num_blocks * block_size)
    keys = keys[is_real].float().nan_to_num(0.0)
    slots = slots[is_real]
    least_scale = keys.abs().amax(1).clamp(min=1e-4) / FP8_MAX
    scale = least_scale.log2().ceil().exp2()
    where = (slots // block_size, slots % block_size)
    scales[where] = scale
    codes[where] = (keys / scale[:, None]).to(torch.float8_e4m3fn).view(torch.uint8)


def _read_keys(codes: torch.Tensor, scales: torch.Tensor, block_ids: torch.Tensor, seq_len: int) -> torch.Tensor:
    """One request's, as float32 [seq_len, key size]."""
    num_blocks, block_size, _ = codes.shape
    # A wild id is for the guard to report, so it must not crash the worker.
    block_ids = block_ids[: math.ceil(seq_len / block_size)].clamp(0, num_blocks - 1)
    keys = codes[block_ids].view(torch.float8_e4m3fn).float() * scales[block_ids][..., None]
    return keys.flatten(0, 1)[:seq_len]


def _scores(query: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """[tokens, positions]: the weighted sum of the heads' positive products."""
    products = query.float() @ keys.T
    return (weights[:, None].float() @ products.relu_())[:, 0].nan_to_num_()


def choose(
    query: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    batch: Batch,
    chosen: torch.Tensor,
    pool_size: int = 1,
) -> None:
    """Fills each token's row of `chosen` with the keys that score best, and pads it with -1.

    A key stands for `pool_size` positions, and a token may choose it if none of them comes after the token.

    query    [tokens, heads, key size]
    weights  [tokens, heads]
    chosen   [tokens, top k]
    """
    codes, scales = _codes_and_scales(cache)
    num_heads = query.shape[1]
    top_k = chosen.shape[1]
    for request, (tokens, seq_len) in enumerate(batch.tokens_and_lengths()):
        num_keys = seq_len // pool_size
        positions = torch.arange(max(num_keys, top_k))
        # A request that is no longer than the top k takes all its positions, and needs no scores.
        keys = _read_keys(codes, scales, batch.block_table[request], num_keys) if num_keys > top_k else None
        tokens_at_a_time = max(_SCORES_AT_A_TIME // (num_heads * len(positions)), 1)
        for some_tokens in torch.arange(tokens.start, tokens.stop).split(tokens_at_a_time):
            last_key = (seq_len - tokens.stop + some_tokens + 1)[:, None] // pool_size - 1
            if keys is None:
                best = positions
            else:
                scores = _scores(query[some_tokens], weights[some_tokens], keys)
                best = scores.masked_fill_(positions > last_key, -torch.inf).topk(top_k).indices
            chosen[some_tokens] = torch.where(best <= last_key, best, -1).to(chosen.dtype)
