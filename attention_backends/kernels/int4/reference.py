"""The 4-bit cache's writes and attention, in plain torch."""

import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.int4.codec import decode, encode, rotate, rows_of
from attention_backends.kernels.int4.layout import (
    FIRST_SLOTS,
    FIRST_TOKENS,
    LAG,
    RECENT_TOKENS,
    SLOTS_PER_FP16_ROW,
    Caches,
    codes_and_scales,
    first_rows,
)


def write_recent(caches: Caches, first: torch.Tensor, second: torch.Tensor, slots: torch.Tensor) -> None:
    """Stores [tokens, key heads, size] keys and values, or latents and rotary parts. A negative slot is padding."""
    block_size = caches.recent.shape[2]
    for slot, row in zip(slots.tolist(), rows_of(caches.shape, first, second), strict=False):
        if slot >= 0:
            caches.recent[slot // block_size, :, slot % block_size] = row


def pack(caches: Caches, recent_batch: Batch, slots: torch.Tensor) -> None:
    """Fills each new token's slot in the packed cache, from the recent one, whose block table the batch has."""
    shape = caches.shape
    codes, scales = codes_and_scales(caches.packed)
    for request, (tokens, seq_len) in enumerate(recent_batch.tokens_and_lengths()):
        for position, token in enumerate(tokens, start=seq_len - len(tokens)):
            block_id, slot = divmod(int(slots[token]), codes.shape[2])
            if block_id < 0:
                continue
            source = position // SLOTS_PER_FP16_ROW if position < FIRST_SLOTS else position - LAG
            row = _read(caches.recent, recent_batch.block_table[request], torch.tensor([source]))[0]
            if position < FIRST_SLOTS:
                row_bytes = codes.new_zeros(len(row), SLOTS_PER_FP16_ROW * shape.code_bytes)
                row_bytes.view(torch.float16)[:, : shape.size] = row
                codes[block_id, :, slot] = row_bytes.chunk(SLOTS_PER_FP16_ROW, -1)[position % SLOTS_PER_FP16_ROW]
                scales[block_id, :, slot] = 0
            else:
                codes[block_id, :, slot], scales[block_id, :, slot] = encode(shape, row)


def _read(cache: torch.Tensor, block_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """[positions, heads, content]."""
    positions = positions.to(cache.device)
    return cache[block_ids[positions // cache.shape[2]], :, positions % cache.shape[2]]


def _rows_seen(caches: Caches, block_ids: torch.Tensor, recent_block_ids: torch.Tensor, end: int) -> torch.Tensor:
    """float64 [end, key heads, row size]: what the query at position end - 1 reads."""
    num_older = max(end - RECENT_TOKENS, 0)
    num_first = min(num_older, FIRST_TOKENS)
    slots = torch.arange(num_first, num_older) + LAG
    codes, scales = (_read(plane, block_ids, slots) for plane in codes_and_scales(caches.packed))
    parts = [
        _read(first_rows(caches.packed, caches.shape), block_ids, torch.arange(num_first)),
        decode(caches.shape, codes, scales),
        _read(caches.recent, recent_block_ids, torch.arange(num_older, end)),
    ]
    return torch.cat([part.double() for part in parts])


def attend(
    query: torch.Tensor,
    query_rope: torch.Tensor | None,
    caches: Caches,
    batch: Batch,
    recent_table: torch.Tensor,
    out: torch.Tensor,
    scale: float,
) -> None:
    """Causal attention for [tokens, heads, head size] queries. MLA's have a rotary part too.

    The batch has the packed cache's block table. What a query reads depends only on its own position, so prefill,
    decode and a prefix hit all give one result.
    """
    head_size = caches.shape.head_size
    kv_heads = caches.packed.shape[1]
    for request, (tokens, seq_len) in enumerate(batch.tokens_and_lengths()):
        for end, token in enumerate(tokens, start=seq_len - len(tokens) + 1):
            rows = _rows_seen(caches, batch.block_table[request], recent_table[request], end)
            if query_rope is None:
                queries = query[token].double()
                keys, values = rows.chunk(2, -1)
            else:
                queries = torch.cat([rotate(query[token].double()), query_rope[token].double()], -1)
                keys = rows
                values = rows[..., :head_size]
            scores = torch.einsum("hgd,nhd->hgn", queries.unflatten(0, (kv_heads, -1)), keys) * scale
            out[token] = rotate(torch.einsum("hgn,nhd->hgd", scores.softmax(-1), values).flatten(0, 1))
