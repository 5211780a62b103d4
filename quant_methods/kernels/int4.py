"""The INT4 format: compressed-tensors' symmetric `pack-quantized`, with signed scales."""

from typing import NamedTuple

import torch

CODES_PER_WORD = 8
_BIAS = 8


class Int4(NamedTuple):
    packed: torch.Tensor  # int32 [..., rows, columns / 8]: code + 8 in four bits, the first column lowest
    scales: torch.Tensor  # the weights' dtype [..., rows, columns / group size]


def quantize(weights: torch.Tensor, group_size: int) -> Int4:
    """Round [experts, rows, columns] weights. A group that holds NaN or infinity gets a scale that is not finite.

    A scale takes the sign that gives its group's largest weight the code -8, so all sixteen codes are of use.
    """
    experts, rows, columns = weights.shape
    packed = weights.new_empty(experts, rows, columns // 2, dtype=torch.uint8)
    scales = weights.new_empty(experts, rows, columns // group_size)
    for expert in range(experts):  # One at a time, so that the float32 copy stays small.
        groups = weights[expert].to(torch.float32, copy=True).view(rows, -1, group_size)
        low, high = groups.amin(-1), groups.amax(-1)
        scale = (torch.where(high > -low, high, low) / -_BIAS).to(weights.dtype)
        scales[expert] = scale.masked_fill_(scale == 0, 1)
        codes = groups.div_(scale[..., None]).round_().clamp_(-_BIAS, _BIAS - 1).add_(_BIAS).view(rows, -1, 2)
        packed[expert] = torch.add(codes[..., 0], codes[..., 1], alpha=16)
    return Int4(packed.view(torch.int32), scales)


def dequantize(weights: Int4) -> torch.Tensor:
    """The exact values, in float32."""
    shifts = 4 * torch.arange(CODES_PER_WORD, device=weights.packed.device)
    codes = (weights.packed[..., None] >> shifts & 15) - _BIAS
    return (codes.view(*weights.scales.shape, -1) * weights.scales[..., None].float()).flatten(-2)
