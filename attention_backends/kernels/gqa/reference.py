"""Grouped-query attention over vLLM's blocks, in plain torch.

A cache is [blocks, key heads, block size, 2 * head size], with each key followed by its value. Its last dimension is
contiguous, and the others may have any strides.
"""

import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.e4m3 import to_fp8


def write(
    cache: torch.Tensor, key: torch.Tensor, value: torch.Tensor, slots: torch.Tensor, k_scale: float, v_scale: float
) -> None:
    """Stores [tokens, key heads, head size] keys and values, divided by their scales. A negative slot is padding."""
    block_size = cache.shape[2]
    scaled = torch.cat([key.float() / torch.tensor(k_scale), value.float() / torch.tensor(v_scale)], -1)
    stored = to_fp8(scaled) if cache.dtype == torch.float8_e4m3fn else scaled.to(cache.dtype)
    for slot, contents in zip(slots.tolist(), stored, strict=True):
        if slot >= 0:
            cache[slot // block_size, :, slot % block_size] = contents


def attend(
    query: torch.Tensor,
    cache: torch.Tensor,
    batch: Batch,
    out: torch.Tensor,
    scale: float,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    window: int = 0,
    soft_cap: float = 0.0,
    sinks: torch.Tensor | None = None,
) -> None:
    """Causal attention for [tokens, heads, head size] queries. A window counts the query's own position; 0 is none.

    `sinks` is [heads]. Each is one more score in its head's softmax, with a value of zero.
    """
    _, kv_heads, block_size, _ = cache.shape
    cache_bytes = cache.view(torch.uint8)
    for request, (tokens, seq_len) in enumerate(batch.tokens_and_lengths()):
        for token in tokens:
            end = max(seq_len - (tokens[-1] - token), 0)
            oldest = max(end - window, 0) if window else 0
            positions = torch.arange(oldest, end, device=cache.device)
            block_ids = batch.block_table[request, positions // block_size]
            seen = cache_bytes[block_ids, :, positions % block_size].view(cache.dtype).double()
            key, value = seen.chunk(2, -1)
            groups = query[token].double().unflatten(0, (kv_heads, -1))
            scores = torch.einsum("hgd,nhd->hgn", groups, key) * scale * k_scale
            if soft_cap:
                scores = soft_cap * torch.tanh(scores / soft_cap)
            if sinks is not None:
                scores = torch.cat([scores, sinks.double().view(kv_heads, -1, 1)], -1)
            weights = scores.softmax(-1)[..., : len(positions)]
            out[token] = torch.einsum("hgn,nhd->hgd", weights, value).flatten(0, 1) * v_scale
