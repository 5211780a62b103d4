"""Kernels that take the place of torch's smallest operations in a replay. They give the same bits, sooner."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.launches import bind
from quant_methods.kernels.simd.vectors import ONE, WIDE, Array

_DTYPES = (torch.bfloat16, torch.float16)


@v.uncounted
def _add(a: Array, b: Array, out: Array) -> None:
    for i in range(0, len(out), WIDE):
        v.store(out, i, ONE, v.wide_load(a, i, ONE) + v.wide_load(b, i, ONE))


@v.uncounted
def _scale(x: Array, factor: float, out: Array) -> None:
    for i in range(0, len(out), WIDE):
        v.store(out, i, ONE, v.wide_load(x, i, ONE) * np.float32(factor))


def _is_like(tensor: Any, out: torch.Tensor) -> bool:
    return torch.is_tensor(tensor) and tensor.is_contiguous() and (tensor.dtype, tensor.shape) == (out.dtype, out.shape)


def kernel_for(operation: Any, args: tuple, out: Any, dtype: torch.dtype) -> Callable[[], object] | None:
    """A call that fills `out` as torch's operation does, if there is a kernel for that in the model's dtype."""
    if operation not in (torch.ops.aten.add.Tensor, torch.ops.aten.mul.Tensor):
        return None
    left, right = args
    if out.dtype != dtype or dtype not in _DTYPES or out.numel() % WIDE or not _is_like(left, out):
        return None
    if operation is torch.ops.aten.add.Tensor and _is_like(right, out):
        return bind(_add, left, right, out)
    if operation is torch.ops.aten.mul.Tensor and isinstance(right, float):
        return bind(_scale, left, right, out)
    return None


def warm_up(dtype: torch.dtype) -> None:
    if dtype in _DTYPES:
        x = torch.zeros(WIDE, dtype=dtype)
        bind(_add, x, x, x)()
        bind(_scale, x, 1.0, x)()
