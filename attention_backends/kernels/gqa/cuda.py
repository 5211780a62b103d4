"""Grouped-query attention in Triton, over FP8 blocks."""

import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.triton_attention import launch
from attention_backends.kernels.triton_attention.arguments import Scales
from attention_backends.kernels.triton_attention.launch import Tile
from quant_methods.kernels.tuning.tiles import Gpu, Tiers, tiers_for

HEAD_SIZES = range(16, 257, 16)


def shape_name(head_size: int, group: int) -> str:
    """The shape's key in the tuning tables."""
    return f"gqa {head_size} with {group} heads to a key"


def tiles(gpu: Gpu, head_size: int, group: int) -> Tiers[Tile]:
    """The tile to use, by the number of rows that a request has under each key head."""
    return tiers_for(gpu, Tile, shape_name(head_size, group), "gqa" if head_size <= 128 else "wide gqa")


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
    max_decode_len: int,
    max_query_len: int,
    tiers: Tiers[Tile],
    sinks: torch.Tensor | None = None,
) -> None:
    """As the reference, with the scales on the device.

    No request has more than `max_query_len` new tokens. One that decodes has at most `max_decode_len`.
    """
    group = query.shape[1] // cache.shape[1]
    scales = Scales(scale, k_scale, v_scale)
    for tile, query_lens in launch.tiles_by_query_len(tiers, group, max_decode_len, max_query_len):
        launch.attend(query, cache, batch, out, scales, tile, query_lens, window, soft_cap, sinks)
