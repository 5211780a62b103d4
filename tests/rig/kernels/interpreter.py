"""Repairs Triton's interpreter, which does arithmetic on the bits of BF16, and converts FP8 wrongly."""

import functools
import os

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_NARROW = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn}


def _widened(handle):
    if dtype := _NARROW.get(handle.dtype.scalar):
        return TensorHandle(torch.from_numpy(handle.data.copy()).view(dtype).float().numpy(), tl.float32)
    return handle


def _rounded(handle, dtype):
    if dtype not in _NARROW:
        return handle
    values, bits = torch.from_numpy(handle.data.copy()), torch.uint16
    if dtype == tl.float8e4nv:
        values, bits = values.clamp(-448, 448), torch.uint8
    return TensorHandle(values.to(_NARROW[dtype]).view(bits).numpy(), dtype)


@functools.cache
def repair():
    """Does nothing where kernels are compiled."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    cast, binary, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op, InterpreterBuilder.create_dot
    patch_tensor = interpreter._patch_lang_tensor

    def convert(builder, source, target, rounding=None):
        wide = tl.float32 if target.scalar in _NARROW else target
        return _rounded(cast(builder, _widened(source), wide), target.scalar)

    def combine(builder, left, right, operation):
        result = binary(builder, _widened(left), _widened(right), operation)
        return result if result.data.dtype == bool else _rounded(result, left.dtype.scalar)

    def index_by_item(tensor, scope):  # Triton 3.6 calls int() on an array, which numpy 2.4 refuses.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def launch(function, *args, grid, **kwargs):  # Mamba's grid function puts a raw tensor among the arguments.
        return run(function, *args, grid=(lambda meta: grid(dict(meta))) if callable(grid) else grid, **kwargs)

    run, interpreter.InterpretedFunction.run = interpreter.InterpretedFunction.run, launch
    Autotuner._bench = lambda *args, **kwargs: [0.0]  # Timing needs a driver.
    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = convert
    InterpreterBuilder.binary_op = combine
    InterpreterBuilder.create_dot = lambda builder, a, b, *rest: dot(builder, _widened(a), _widened(b), *rest)
    InterpreterBuilder.get_bf16 = lambda builder, value: _rounded(
        TensorHandle(np.float32([value]), tl.float32), tl.bfloat16
    )
    interpreter._patch_lang_tensor = index_by_item
    np.seterr(all="ignore")  # Masked lanes may hold anything.
