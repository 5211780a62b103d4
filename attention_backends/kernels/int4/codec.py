"""From keys and values to the 4-bit cache's rows and slots, and back, in plain torch."""

import torch

from attention_backends.kernels.e4m3 import FP8_MAX, to_fp8
from attention_backends.kernels.int4.layout import LARGEST, PEAK_STEPS, RowShape


def rotate(vectors: torch.Tensor) -> torch.Tensor:
    """Multiplies by Hadamard's orthonormal matrix, which is its own inverse."""
    size = vectors.shape[-1]
    matrix = vectors.new_ones(1, 1)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return vectors @ matrix * size**-0.5


def to_fp16(values: torch.Tensor) -> torch.Tensor:
    """Saturates, and stores no NaN."""
    return values.nan_to_num(0.0).clamp(-LARGEST, LARGEST).half()


def rows_of(shape: RowShape, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """The FP16 rows for keys and values, or for latents and rotary parts."""
    if shape.rope_size:
        return to_fp16(torch.cat([rotate(first.float()), second.float()], -1))
    return to_fp16(torch.cat([first.float(), rotate(second.float())], -1))


def round_to_4_bits(vectors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The int8 codes and the FP16 scale of each float32 vector.

    Of the grids that PEAK_STEPS give, the codes are those that point most nearly along the vector. The scale keeps the
    vector's product with itself. The scale of least error is a little smaller, and would lower the score of just the
    key that a query looks for.
    """
    lowest, highest = vectors.aminmax(dim=-1, keepdim=True)
    peak = torch.where(-lowest >= highest, lowest, highest)
    best_codes = torch.zeros_like(vectors)
    best_fit = torch.zeros_like(peak)
    for steps in PEAK_STEPS:
        codes = (vectors * (-steps / peak)).round().clamp(-8, 7)
        fit = (codes * vectors).sum(-1, keepdim=True) ** 2 / codes.square().sum(-1, keepdim=True)
        is_better = fit > best_fit  # A vector of zeros has NaN here, and keeps its codes of zero.
        best_codes = torch.where(is_better, codes, best_codes)
        best_fit = torch.where(is_better, fit, best_fit)
    scale = vectors.square().sum(-1, keepdim=True) / (best_codes * vectors).sum(-1, keepdim=True)
    return best_codes.to(torch.int8), to_fp16(scale)


def encode(shape: RowShape, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The slots for FP16 rows: uint8 [..., code bytes] and FP16 [..., 2]."""
    first, second = rows.float().tensor_split([shape.head_size], -1)
    first_codes, first_scale = round_to_4_bits(first)
    if shape.rope_size:
        low, high = first_codes.chunk(2, -1)
        second_scale = (second.abs().amax(-1, keepdim=True) / FP8_MAX).half()
        rope_codes = to_fp8(second / second_scale).view(torch.int8)
        codes = torch.cat([low & 15 | high << 4, rope_codes], -1)
    else:
        second_codes, second_scale = round_to_4_bits(second)
        codes = first_codes & 15 | second_codes << 4
    return codes.view(torch.uint8), torch.cat([first_scale, second_scale], -1)


def decode(shape: RowShape, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The float32 rows that slots stand for."""
    nibbles, rope_codes = codes.view(torch.int8).tensor_split([shape.nibble_bytes], -1)
    low = (nibbles << 4) >> 4
    high = nibbles >> 4
    first_scale, second_scale = scales.float().chunk(2, -1)
    if shape.rope_size:
        rope = rope_codes.view(torch.float8_e4m3fn).float()
        return torch.cat([low * first_scale, high * first_scale, rope * second_scale], -1)
    return torch.cat([low * first_scale, high * second_scale], -1)
