"""The FP8 format of the cache, in plain torch."""

import torch

FP8_MAX = 448.0


def to_fp8(values: torch.Tensor) -> torch.Tensor:
    """Saturates, and stores no NaN."""
    return values.nan_to_num(0.0).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
