"""The conversion in plain torch, between any two formats."""

import torch

from attention_backends.kernels.conversion.rows import (
    DS_MLA,
    DS_MLA_MIN_SCALE,
    DS_MLA_SCALE_BYTES,
    DS_MLA_TILE,
    FP8,
    RowParts,
)
from attention_backends.kernels.e4m3 import FP8_MAX, to_fp8

_CHUNK_ELEMENTS = 1 << 22  # About so many are converted at a time, which bounds the memory of the float32 copies.


def convert(
    source: torch.Tensor,
    target: torch.Tensor,
    source_block_ids: torch.Tensor,
    target_block_ids: torch.Tensor,
    parts: RowParts,
) -> None:
    """target[target_block_ids] = source[source_block_ids], in the target's format.

    Both caches are [blocks, heads, slots, row], and both lists of ids are int64 [n]. Between equal dtypes the bytes are
    copied, whatever they mean.
    """
    blocks_per_chunk = _CHUNK_ELEMENTS // source[0].numel() + 1
    source_chunks = source_block_ids.split(blocks_per_chunk)
    target_chunks = target_block_ids.split(blocks_per_chunk)
    for source_ids, target_ids in zip(source_chunks, target_chunks, strict=True):
        # Blocks are indexed as bytes, which works for every dtype on every device.
        rows = source.view(torch.uint8).index_select(0, source_ids).view(source.dtype)
        if source.dtype != target.dtype:
            values = _to_float32(rows, parts)
            rows = _from_float32(values, target.dtype, parts)
        target.view(torch.uint8).index_copy_(0, target_ids, rows.view(torch.uint8))


def _to_float32(rows: torch.Tensor, parts: RowParts) -> torch.Tensor:
    if rows.dtype == DS_MLA:
        return _unpack_ds_mla(rows, parts.first_size)
    if rows.dtype == FP8:
        return rows.float() * _column_scales(rows, parts)
    return rows.float()


def _from_float32(values: torch.Tensor, dtype: torch.dtype, parts: RowParts) -> torch.Tensor:
    if dtype == DS_MLA:
        return _pack_ds_mla(values, parts.first_size)
    if dtype == FP8:
        return to_fp8(values / _column_scales(values, parts))
    return values.to(dtype)


def _column_scales(rows: torch.Tensor, parts: RowParts) -> torch.Tensor:
    columns = torch.arange(rows.shape[-1], device=rows.device)
    return torch.where(columns < parts.first_size, parts.first_scale, parts.second_scale)


def _unpack_ds_mla(rows: torch.Tensor, latent_size: int) -> torch.Tensor:
    rotary_start = latent_size + latent_size // DS_MLA_TILE * DS_MLA_SCALE_BYTES
    codes = rows[..., :latent_size].view(FP8)
    scales = rows[..., latent_size:rotary_start].view(torch.float32)
    rotary = rows[..., rotary_start:].view(torch.bfloat16)
    tiles = codes.float().unflatten(-1, (-1, DS_MLA_TILE)) * scales[..., None]
    return torch.cat([tiles.flatten(-2), rotary.float()], -1)


def _pack_ds_mla(values: torch.Tensor, latent_size: int) -> torch.Tensor:
    tiles = values[..., :latent_size].unflatten(-1, (-1, DS_MLA_TILE)).nan_to_num(0.0)
    largest = tiles.abs().amax(-1).double()
    least_scales = (largest / FP8_MAX).clamp(min=DS_MLA_MIN_SCALE)
    scales = least_scales.log2().ceil().exp2().float()
    codes = to_fp8(tiles / scales[..., None]).flatten(-2)
    rotary = values[..., latent_size:].bfloat16()
    return torch.cat([section.contiguous().view(torch.uint8) for section in (codes, scales, rotary)], -1)
