"""Reads MXFP4 and NVFP4 weights. snug keeps such experts as they are, but a calibration must run them."""

from collections.abc import Mapping
from typing import Any

import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

_EXPONENT_BIAS = 127


def is_fp4(quantization: Mapping[str, Any] | None) -> bool:
    """`quantization` is the `quantization_config` of a config.json."""
    return any("fp4" in str((quantization or {}).get(key)).lower() for key in ("quant_method", "quant_algo", "format"))


def dequantize_fp4(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Each byte of `codes` holds two numbers. `scales` is [rows, groups]: exponents for MXFP4, and FP8 for NVFP4."""
    num_rows, num_groups = scales.shape
    codes = codes.reshape(num_rows, -1)
    values = unpack_fp4_from_uint8(codes, num_rows, 2 * codes.shape[1], torch.float32)
    factors = torch.exp2(scales.float() - _EXPONENT_BIAS) if scales.dtype == torch.uint8 else scales.float()
    return (values.view(num_rows, num_groups, -1) * factors[..., None]).flatten(1)
