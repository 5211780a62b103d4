"""The 4-bit cache in plain torch. A handoff uses its codec too."""

import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.e4m3 import FP8_MAX, to_fp8
from attention_backends.kernels.int4.layout import (
    FIRST_SLOTS,
    FIRST_TOKENS,
    LAG,
    LARGEST,
    PEAK_STEPS,
    RECENT_TOKENS,
    SLOTS_PER_FP16_ROW,
    Caches,
    RowShape,
    codes_and_scales,
    first_rows,
)


def rotate(vectors: torch.Tensor) -> torch.Tensor:
    """Multiplies by Hadamard's orthonormal matrix, which is its own inverse."""
    size = vectors.shape[-1]
    matrix = vectors.new_ones(1, 1)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return vectors @ matrix * size**-0.5


def to_fp16(values: torch.Tensor) -> torch.Tensor:
    """Saturates, and stores no NaN."""
    return values.nan_to_num(0.0).clamp(-LARGEST, LARGEST).half()


def rows_of(shape: RowShape, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """The FP16 rows for keys and values, or for latents and rotary parts."""
    if shape.rope_size:
        return to_fp16(torch.cat([rotate(first.float()), second.float()], -1))
    return to_fp16(torch.cat([first.float(), rotate(second.float())], -1))


def round_to_4_bits(vectors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The int8 codes and the FP16 scale of each float32 vector.

    Of the grids that PEAK_STEPS give, the codes are those that point most nearly along the vector. The scale keeps the
    vector's product with itself. The scale of least error is a little smaller, and would lower the score of just the
    key that a query looks for.
    """
    lowest, highest = vectors.aminmax(dim=-1, keepdim=True)
    peak = torch.where(-lowest >= highest, lowest, highest)
    best_codes = torch.zeros_like(vectors)
    best_fit = torch.zeros_like(peak)
    for steps in PEAK_STEPS:
        codes = (vectors * (-steps / peak)).round().clamp(-8, 7)
        fit = (codes * vectors).sum(-1, keepdim=True) ** 2 / codes.square().sum(-1, keepdim=True)
        is_better = fit > best_fit  # A vector of zeros has NaN here, and keeps its codes of zero.
        best_codes = torch.where(is_better, codes, best_codes)
        best_fit = torch.where(is_better, fit, best_fit)
    scale = vectors.square().sum(-1, keepdim=True) / (best_codes * vectors).sum(-1, keepdim=True)
    return best_codes.to(torch.int8), to_fp16(scale)


def encode(shape: RowShape, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The slots for FP16 rows: uint8 [..., code bytes] and FP16 [..., 2]."""
    first, second = rows.float().tensor_split([shape.head_size], -1)
    first_codes, first_scale = round_to_4_bits(first)
    if shape.rope_size:
        low, high = first_codes.chunk(2, -1)
        second_scale = (second.abs().amax(-1, keepdim=True) / FP8_MAX).half()
        rope_codes = to_fp8(second / second_scale).view(torch.int8)
        codes = torch.cat([low & 15 | high << 4, rope_codes], -1)
    else:
        second_codes, second_scale = round_to_4_bits(second)
        codes = first_codes & 15 | second_codes << 4
    return codes.view(torch.uint8), torch.cat([first_scale, second_scale], -1)


def decode(shape: RowShape, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The float32 rows that slots stand for."""
    nibbles, rope_codes = codes.view(torch.int8).tensor_split([shape.nibble_bytes], -1)
    low = (nibbles << 4) >> 4
    high = nibbles >> 4
    first_scale, second_scale = scales.float().chunk(2, -1)
    if shape.rope_size:
        rope = rope_codes.view(torch.float8_e4m3fn).float()
        return torch.cat([low * first_scale, high * first_scale, rope * second_scale], -1)
    return torch.cat([low * first_scale, high * second_scale], -1)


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
