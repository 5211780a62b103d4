"""A linear layer in plain torch, in float64."""

import torch


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    out = x.double() @ weight.double().T
    if bias is not None:
        out += bias.double()
    return out.to(x.dtype)
