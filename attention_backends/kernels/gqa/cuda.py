"""Grouped-query attention in Triton, over FP8 blocks."""

import torch

from attention_backends.kernels import paged
from attention_backends.kernels.batch import Batch
from quant_methods.kernels.tuning.tiles import Gpu, Tiers, tiers_for

HEAD_SIZES = range(16, 257, 16)


def shape_name(size: int, group: int) -> str:
    return f"gqa {size} with {group} heads to a key"


def tiles(gpu: Gpu, size: int, group: int) -> Tiers[paged.Tile]:
    """By the rows that a request has for each key head."""
    return tiers_for(gpu, paged.Tile, shape_name(size, group), "gqa" if size <= 128 else "wide gqa")


def attend(
    query: torch.Tensor,
    cache: torch.Tensor,
    batch: Batch,
    out: torch.Tensor,
    scale: float,
    k_scale: torch.Tensor,
    v_scale: torch.Tensor,
    window: int,
    soft_cap: float,
    decode_length: int,
    longest: int,
    tiers: Tiers[paged.Tile],
) -> None:
    """As the reference, with the scales on the device.

    No request has more than `longest` new tokens. Those with at most `decode_length` get a tile of their own.
    """
    group = query.shape[1] // cache.shape[1]
    arguments = (query, None, cache, batch, out, None, scale, k_scale, v_scale, window, soft_cap)
    few, many = tiers.at(min(decode_length, longest) * group), tiers.at(longest * group)
    if few != many:
        paged.attend(*arguments, (1, decode_length), few)
    paged.attend(*arguments, (1 if few == many else decode_length + 1, longest), many)
