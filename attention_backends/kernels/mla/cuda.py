"""MLA's decode and its cache write in Triton, over FP8 blocks."""

import torch

from attention_backends.kernels import fp8, paged
from attention_backends.kernels.batch import Batch
from quant_methods.kernels.tuning.tiles import Gpu, Tiers, tiers_for

LATENT, ROPE = 512, 64


def shape_name(heads: int) -> str:
    return f"mla with {heads} heads"


def tiles(gpu: Gpu, heads: int) -> Tiers[paged.Tile]:
    """By the rows that a request has."""
    return tiers_for(gpu, paged.Tile, shape_name(heads), "mla")


def write(
    cache: torch.Tensor, latent: torch.Tensor, rope: torch.Tensor, slots: torch.Tensor, k_scale: torch.Tensor
) -> None:
    """Store [tokens, latent size] and [tokens, rotary size], divided by the scale. A negative slot is padding."""
    fp8.write(cache[:, None], latent[:, None], rope[:, None], slots, k_scale, k_scale)


def attend(
    query: torch.Tensor,
    query_rope: torch.Tensor,
    cache: torch.Tensor,
    batch: Batch,
    out: torch.Tensor,
    lse: torch.Tensor,
    scale: float,
    k_scale: torch.Tensor,
    longest: int,
    tiers: Tiers[paged.Tile],
) -> None:
    """As the reference, with the scale on the device. No request has more than `longest` new tokens."""
    tile = tiers.at(longest * query.shape[1])
    paged.attend(
        query, query_rope, cache[:, None], batch, out, lse, scale, k_scale, k_scale, 0, 0.0, (1, longest), tile
    )
