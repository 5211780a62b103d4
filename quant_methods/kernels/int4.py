"""The INT4 format: compressed-tensors' symmetric `pack-quantized`, with signed scales."""

from typing import NamedTuple

import torch

CODES_PER_WORD = 8
_BIAS = 8


class Int4(NamedTuple):
    packed: torch.Tensor  # int32 [..., rows, columns / 8]: code + 8 in four bits, the first column lowest
    scales: torch.Tensor  # the weights' dtype [..., rows, columns / group size]


def signed_scales(groups: torch.Tensor, axis: int, dtype: torch.dtype) -> torch.Tensor:
    """Each takes the sign that gives its group's largest weight the code -8, so all sixteen codes are of use."""
    low, high = groups.amin(axis), groups.amax(axis)
    scales = (torch.where(high > -low, high, low) / -_BIAS).to(dtype)
    return scales.masked_fill_(scales == 0, 1)


def nearest_codes(steps: torch.Tensor) -> torch.Tensor:
    """In place."""
    return steps.round_().clamp_(-_BIAS, _BIAS - 1)


def round_to_codes(matrix: torch.Tensor, group_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes, as float32, and the scales. A group that holds NaN or infinity gets a scale that is not finite."""
    groups = matrix.to(torch.float32, copy=True).view(len(matrix), -1, group_size)
    scales = signed_scales(groups, -1, matrix.dtype)
    return nearest_codes(groups.div_(scales[..., None])).view(matrix.shape), scales


def quantize(weights: torch.Tensor, group_size: int) -> Int4:
    """Round and pack [experts, rows, columns] weights."""
    experts, rows, columns = weights.shape
    packed = weights.new_empty(experts, rows, columns // 2, dtype=torch.uint8)
    scales = weights.new_empty(experts, rows, columns // group_size)
    for expert in range(experts):  # One at a time, so that the float32 copy stays small.
        codes, scales[expert] = round_to_codes(weights[expert], group_size)
        codes = codes.add_(_BIAS).view(rows, -1, 2)
        packed[expert] = torch.add(codes[..., 0], codes[..., 1], alpha=16)
    return Int4(packed.view(torch.int32), scales)


def dequantize(weights: Int4) -> torch.Tensor:
    """The exact values, in float32."""
    shifts = 4 * torch.arange(CODES_PER_WORD, device=weights.packed.device)
    codes = (weights.packed[..., None] >> shifts & 15) - _BIAS
    return (codes.view(*weights.scales.shape, -1) * weights.scales[..., None].float()).flatten(-2)
