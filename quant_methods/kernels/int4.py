"""The INT4 format: compressed-tensors' symmetric `pack-quantized`, with signed scales.

A weight is `code * scale`. A code is a whole number from -8 to 7. A group, which is `group_size` neighbours in a row,
has one scale.
"""

from typing import NamedTuple

import torch

CODES_PER_WORD = 8
CODE_BIAS = 8  # A code is stored with this added, so that its four bits have no sign.


class Int4(NamedTuple):
    packed: torch.Tensor  # int32 [..., rows, columns / 8]: code + 8 in four bits, the first column lowest
    scales: torch.Tensor  # the weights' dtype [..., rows, columns / group size]


def signed_scales(groups: torch.Tensor, axis: int, dtype: torch.dtype) -> torch.Tensor:
    """The scale of each group along `axis`.

    It takes the sign that gives the group's largest weight the code -8, so all sixteen codes are of use. Of two equally
    large weights, the negative one counts. A group that is too small for any scale gets 1, and so rounds to zero.
    """
    lowest = groups.amin(axis)
    highest = groups.amax(axis)
    largest = torch.where(highest > -lowest, highest, lowest)
    scales = (largest / -CODE_BIAS).to(dtype)
    return scales.masked_fill_(scales == 0, 1)


def nearest_codes(steps: torch.Tensor) -> torch.Tensor:
    """Round weights that have been divided by their scales, in place."""
    return steps.round_().clamp_(-CODE_BIAS, CODE_BIAS - 1)


def round_to_codes(matrix: torch.Tensor, group_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes, as float32, and the scales. A group that holds NaN or infinity gets a scale that is not finite."""
    groups = matrix.to(torch.float32, copy=True).view(len(matrix), -1, group_size)
    scales = signed_scales(groups, -1, matrix.dtype)
    codes = nearest_codes(groups.div_(scales[..., None]))
    return codes.view(matrix.shape), scales


def quantize(weights: torch.Tensor, group_size: int) -> Int4:
    """Round and pack [experts, rows, columns] weights."""
    num_experts, num_rows, num_columns = weights.shape
    packed_bytes = weights.new_empty(num_experts, num_rows, num_columns // 2, dtype=torch.uint8)
    scales = weights.new_empty(num_experts, num_rows, num_columns // group_size)
    for expert in range(num_experts):  # One at a time, so that the float32 copy stays small.
        codes, expert_scales = round_to_codes(weights[expert], group_size)
        pairs = codes.add_(CODE_BIAS).view(num_rows, -1, 2)
        packed_bytes[expert] = torch.add(pairs[..., 0], pairs[..., 1], alpha=16)  # The second takes the high nibble.
        scales[expert] = expert_scales
    return Int4(packed_bytes.view(torch.int32), scales)


def dequantize(weights: Int4) -> torch.Tensor:
    """The exact values, in float32."""
    shifts = 4 * torch.arange(CODES_PER_WORD, device=weights.packed.device)
    codes = ((weights.packed[..., None] >> shifts) & 0xF) - CODE_BIAS
    groups = codes.view(*weights.scales.shape, -1)
    return (groups * weights.scales[..., None].float()).flatten(-2)
