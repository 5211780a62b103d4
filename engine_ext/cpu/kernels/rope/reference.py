import torch


def rotate(x: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor, head_size: int) -> torch.Tensor:
    """NeoX-style rotary embedding of [tokens, ...] heads. A row of `cos_sin` has the cosines, then the sines."""
    cos, sin = cos_sin[positions, None].double().chunk(2, -1)
    half = cos.shape[-1]
    a, b, rest = x.double().reshape(len(positions), -1, head_size).split([half, half, head_size - 2 * half], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1).view(x.shape).to(x.dtype)
