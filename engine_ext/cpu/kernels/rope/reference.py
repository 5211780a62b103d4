"""Rotary embedding in plain torch, in float64."""

import torch


def rotate(x: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor, head_size: int) -> torch.Tensor:
    """Rotate the heads of x, which is [tokens, ...]. A row of `cos_sin` has a position's cosines, then its sines."""
    cos, sin = cos_sin[positions, None].double().chunk(2, -1)
    half = cos.shape[-1]
    heads = x.double().reshape(len(positions), -1, head_size)
    a, b, unrotated = heads.split([half, half, head_size - 2 * half], -1)
    rotated = torch.cat([a * cos - b * sin, b * cos + a * sin, unrotated], -1)
    return rotated.view(x.shape).to(x.dtype)
