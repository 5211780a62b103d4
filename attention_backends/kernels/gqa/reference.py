"""Grouped-query attention over vLLM's blocks.

A cache is [blocks, key heads, block size, 2 * head size], each key followed by its value, with any strides but the last.
"""

import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.e4m3 import to_fp8


def write(
    cache: torch.Tensor, key: torch.Tensor, value: torch.Tensor, slots: torch.Tensor, k_scale: float, v_scale: float
) -> None:
    """Store [tokens, key heads, head size] keys and values, divided by their scales. A negative slot is padding."""
    rows = torch.cat([key.float() / torch.tensor(k_scale), value.float() / torch.tensor(v_scale)], -1)
    rows = to_fp8(rows) if cache.dtype == torch.float8_e4m3fn else rows.to(cache.dtype)
    for slot, row in zip(slots.tolist(), rows, strict=True):
        if slot >= 0:
            cache[slot // cache.shape[2], :, slot % cache.shape[2]] = row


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
) -> None:
    """Causal attention for [tokens, heads, head size] queries. A window counts the query's own position; 0 is none."""
    starts, block_size, raw = batch.query_start_loc.tolist(), cache.shape[2], cache.view(torch.uint8)
    for request, length in enumerate(batch.seq_lens.tolist()):
        for token in range(starts[request], starts[request + 1]):
            end = length - (starts[request + 1] - 1 - token)
            positions = torch.arange(max(end - window, 0) if window else 0, max(end, 0), device=cache.device)
            rows = raw[batch.block_table[request, positions // block_size], :, positions % block_size]
            key, value = rows.view(cache.dtype).double().chunk(2, -1)
            heads = query[token].double().unflatten(0, (cache.shape[1], -1))
            scores = torch.einsum("hgd,nhd->hgn", heads, key) * scale * k_scale
            if soft_cap:
                scores = soft_cap * torch.tanh(scores / soft_cap)
            out[token] = torch.einsum("hgn,nhd->hgd", scores.softmax(-1), value).flatten(0, 1) * v_scale
