"""Repairs Triton's interpreter, which does arithmetic on the bits of BF16, converts FP8 wrongly, and runs no PTX."""

import functools
import os
import re
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

# numpy lacks these types, so the interpreter holds their bits in unsigned integers.
_NARROW_FLOATS = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn}


def _widened(handle):
    """A narrow float as float32. Any other type stays as it is."""
    if handle.dtype.scalar not in _NARROW_FLOATS:
        return handle
    values = torch.from_numpy(handle.data.copy()).view(_NARROW_FLOATS[handle.dtype.scalar])
    return TensorHandle(values.float().numpy(), tl.float32)


def _rounded(handle, dtype):
    """A float32 as `dtype`, if that is a narrow float. FP8 saturates, as on a GPU."""
    if dtype not in _NARROW_FLOATS:
        return handle
    values = torch.from_numpy(handle.data.copy())
    if dtype == tl.float8e4nv:
        bits = values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        bits = values.to(torch.bfloat16).view(torch.uint16)
    return TensorHandle(bits.numpy(), dtype)


def _compute_narrow_floats_in_float32():
    stock_cast = InterpreterBuilder.cast_impl
    stock_binary_op = InterpreterBuilder.binary_op
    stock_dot = InterpreterBuilder.create_dot

    def cast(builder, source, target, rounding=None):
        wide_target = tl.float32 if target.scalar in _NARROW_FLOATS else target
        return _rounded(stock_cast(builder, _widened(source), wide_target), target.scalar)

    def binary_op(builder, left, right, operation):
        result = stock_binary_op(builder, _widened(left), _widened(right), operation)
        return result if result.data.dtype == bool else _rounded(result, left.dtype.scalar)

    def dot(builder, left, right, *others):
        return stock_dot(builder, _widened(left), _widened(right), *others)

    def bf16_constant(builder, value):
        return _rounded(TensorHandle(np.float32([value]), tl.float32), tl.bfloat16)

    InterpreterBuilder.cast_impl = cast
    InterpreterBuilder.create_fp_to_fp = cast
    InterpreterBuilder.binary_op = binary_op
    InterpreterBuilder.create_dot = dot
    InterpreterBuilder.get_bf16 = bf16_constant


def _index_by_item():
    """Triton 3.6 calls int() on an array, which numpy 2.4 refuses."""
    stock_patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor(tensor, scope):
        stock_patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_tensor


def _give_grid_functions_a_copy():
    """Mamba's grid function writes a raw tensor into the arguments that it is given."""
    stock_run = InterpretedFunction.run

    def run(function, *args, grid, **kwargs):
        def grid_of_copy(arguments):
            return grid(dict(arguments))

        return stock_run(function, *args, grid=grid_of_copy if callable(grid) else grid, **kwargs)

    InterpretedFunction.run = run


def _permute_bytes(a, b, selector):
    """`prmt.b32`: each of the selector's four nibbles picks one of the eight bytes of b and a."""
    both = np.uint64(b) << np.uint64(32) | np.uint64(a)
    picks = [selector >> 4 * place & 15 for place in range(4)]
    assert max(picks) < 8, "a nibble's top bit would ask for the byte's sign"
    return sum(
        (both >> np.uint64(8 * pick) & np.uint64(255)) << np.uint64(8 * place) for place, pick in enumerate(picks)
    )


def _run_ptx_that_widens_bytes():
    """For three instructions, from one register of four bytes to two of FP16."""
    instructions = {"and": np.bitwise_and, "xor": np.bitwise_xor, "prmt": _permute_bytes}

    def inline_asm(builder, text, constraints, values, types, is_pure, pack):
        assert (constraints, pack) == ("=r,=r,r", 4)
        (codes,) = values
        registers = {"$2": np.ascontiguousarray(codes.data).view(np.uint32)}
        for name, operands in re.findall(r"(\w+)\.b32 ([^;]+);", text):
            target, *sources = operands.split(", ")
            arguments = [registers[source] if source in registers else int(source, 0) for source in sources]
            registers[target] = instructions[name](*arguments).astype(np.uint32)
        halves = np.stack([registers["$0"], registers["$1"]], -1).view(np.float16).reshape(codes.data.shape)
        return SimpleNamespace(get_result=lambda index: TensorHandle(halves, tl.float16))

    InterpreterBuilder.create_inline_asm = inline_asm


@functools.cache
def repair():
    """Does nothing where kernels are compiled."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    _compute_narrow_floats_in_float32()
    _index_by_item()
    _run_ptx_that_widens_bytes()
    _give_grid_functions_a_copy()
    Autotuner._bench = lambda *args, **kwargs: [0.0]  # Timing needs a driver.
    np.seterr(all="ignore")  # Masked lanes may hold anything.
