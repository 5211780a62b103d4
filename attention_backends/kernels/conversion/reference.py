"""Copies blocks of one layer from one cache format to another, as plain tensor code.

A cache is [blocks, heads, slots, row], and its dtype tells the format. A float8 row has two parts, each divided by a
scale of the layer's. A uint8 row is vLLM's `fp8_ds_mla`: the latent in FP8, a float32 scale for each of its tiles, and
the rotary part in BF16. Between equal dtypes the bytes are copied, whatever they mean.
"""

from typing import NamedTuple

import torch

from attention_backends.kernels.e4m3 import FP8_MAX, to_fp8

FP8 = torch.float8_e4m3fn
TILE = 128
LEAST_SCALE = 1e-4
_ELEMENTS = 1 << 22  # At a time.


class Row(NamedTuple):
    first: int  # The size of the key, or of MLA's latent. The value or the rotary part follows.
    first_scale: float = 1.0
    second_scale: float = 1.0


def _scales(rows: torch.Tensor, row: Row) -> torch.Tensor:
    return torch.where(torch.arange(rows.shape[-1], device=rows.device) < row.first, row.first_scale, row.second_scale)


def _widen(rows: torch.Tensor, row: Row) -> torch.Tensor:
    if rows.dtype == torch.uint8:
        codes, scales, rotary = rows.tensor_split([row.first, row.first + row.first // TILE * 4], -1)
        latent = codes.view(FP8).float().unflatten(-1, (-1, TILE)) * scales.view(torch.float32)[..., None]
        return torch.cat([latent.flatten(-2), rotary.view(torch.bfloat16).float()], -1)
    return rows.float() * _scales(rows, row) if rows.dtype == FP8 else rows.float()


def _narrow(values: torch.Tensor, dtype: torch.dtype, row: Row) -> torch.Tensor:
    if dtype == torch.uint8:
        tiles = values[..., : row.first].unflatten(-1, (-1, TILE)).nan_to_num(0.0)
        scales = (tiles.abs().amax(-1, keepdim=True).double() / FP8_MAX).clamp(min=LEAST_SCALE).log2().ceil().exp2()
        parts = to_fp8(tiles / scales.float()).flatten(-2), scales.float()[..., 0], values[..., row.first :].bfloat16()
        return torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1)
    return to_fp8(values / _scales(values, row)) if dtype == FP8 else values.to(dtype)


def convert(source: torch.Tensor, target: torch.Tensor, blocks: torch.Tensor, row: Row) -> None:
    """`blocks` is int64 [2, n]: those to read, and those to write."""
    for read, written in blocks.split(_ELEMENTS // source[0].numel() + 1, 1):
        rows = source.view(torch.uint8).index_select(0, read).view(source.dtype)
        if source.dtype != target.dtype:
            rows = _narrow(_widen(rows, row), target.dtype, row)
        target.view(torch.uint8).index_copy_(0, written, rows.view(torch.uint8))
