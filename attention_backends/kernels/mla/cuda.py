"""MLA's decode and its cache write in Triton, over FP8 blocks. To the kernels, the cache has one key head."""

import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.triton_attention import launch
from attention_backends.kernels.triton_attention.arguments import Scales
from attention_backends.kernels.triton_attention.launch import Tile
from attention_backends.kernels.triton_attention.write import write as write_heads
from quant_methods.kernels.tuning.tiles import Gpu, Tiers, tiers_for

LATENT_SIZE = 512
ROPE_SIZE = 64


def shape_name(num_heads: int) -> str:
    """The shape's key in the tuning tables."""
    return f"mla with {num_heads} heads"


def tiles(gpu: Gpu, num_heads: int) -> Tiers[Tile]:
    """The tile to use, by the number of rows that a request has."""
    return tiers_for(gpu, Tile, shape_name(num_heads), "mla")


def write(
    cache: torch.Tensor, latent: torch.Tensor, rope: torch.Tensor, slots: torch.Tensor, k_scale: torch.Tensor
) -> None:
    """Stores [tokens, latent size] and [tokens, rotary size], divided by the scale. A negative slot is padding."""
    write_heads(cache[:, None], latent[:, None], rope[:, None], slots, k_scale, k_scale)


def attend(
    query: torch.Tensor,
    query_rope: torch.Tensor,
    cache: torch.Tensor,
    batch: Batch,
    out: torch.Tensor,
    lse: torch.Tensor,
    scale: float,
    k_scale: torch.Tensor,
    max_query_len: int,
    tiers: Tiers[Tile],
) -> None:
    """As the reference, with the scale on the device. No request has more than `max_query_len` new tokens."""
    num_heads = query.shape[1]
    launch.attend(
        query,
        cache[:, None],
        batch,
        out,
        Scales(scale, k_scale, k_scale),
        tiers.at(max_query_len * num_heads),
        query_lens=range(1, max_query_len + 1),
        query_rope=query_rope,
        lse=lse,
    )
