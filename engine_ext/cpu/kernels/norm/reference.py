"""RMS norm in plain torch, in float64."""

import torch


def rms_norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x.double(), weight.shape, weight.double(), epsilon).to(x.dtype)
