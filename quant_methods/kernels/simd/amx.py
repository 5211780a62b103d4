"""Intel's matrix units, as one operation: a square of float32 sums gains the product of two BF16 blocks.

The left block is `SIDE` plain rows. The right one is `SIDE / 2` lines of `SIDE` words, in which a word holds two
neighbours from one column. A thread calls `acquire` first and `release` last.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from quant_methods.kernels.simd import instructions as op
from quant_methods.kernels.simd.vectors import Emitter

USABLE = op.HAS_AMX and torch.cpu._init_amx()  # Linux wants each process to ask.
SIDE = 32

_HALF, _LINE_BYTES = SIDE // 2, 4 * SIDE
_QUARTERS = tuple(enumerate(itertools.product((0, 1), repeat=2)))  # Registers 0 to 3, each with its row and column.
_LEFT, _RIGHT = 4, 6  # Each block takes two registers.

SHAPES = np.zeros(64, np.uint8)  # As LDTILECFG reads them: palette 1, and eight registers of 16 rows of 64 bytes.
SHAPES[0], SHAPES[16:32:2], SHAPES[48:56] = 1, 64, _HALF

_Number = ir.IntType(64)


def _issue(builder: Any, name: str, *operands: Any) -> None:
    """A plain int names a register."""
    operands = tuple(ir.IntType(8)(part) if isinstance(part, int) else part for part in operands)
    op.call(builder, f"llvm.x86.{name}", ir.VoidType(), *operands)


def _address(context: Any, builder: Any, kind: Any, array: Any, *at: Any) -> Callable[[Any], Any]:
    """A function from a number of bytes to the address so far past an array's element `at`, or its first."""
    first = context.make_array(kind)(context, builder, array).data
    start = builder.bitcast(builder.gep(first, at or [_Number(0)]), cgutils.voidptr_t)
    return lambda offset: builder.gep(start, [_Number(offset) if isinstance(offset, int) else offset])


@intrinsic
def acquire(_: Any, shapes: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _issue(builder, "ldtilecfg", _address(context, builder, shapes, args[0])(0))

    return types.none(shapes), emit


@intrinsic
def release(_: Any) -> Emitter:
    return types.none(), lambda context, builder, *_: _issue(builder, "tilerelease")


@intrinsic
def add_product(_: Any, left: Any, left_at: Any, right: Any, right_at: Any, row_bytes: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows, lines = _address(context, builder, left, *args[:2]), _address(context, builder, right, *args[2:4])
        for half in (0, 1):
            _issue(builder, "tileloadd64", _LEFT + half, rows(builder.mul(args[4], _Number(half * _HALF))), args[4])
            _issue(builder, "tileloadd64", _RIGHT + half, lines(half * 4 * _HALF), _Number(_LINE_BYTES))
        for register, (row, column) in _QUARTERS:
            _issue(builder, "tdpbf16ps", register, _LEFT + row, _RIGHT + column)

    return types.none(left, types.int64, right, types.int64, types.int64), emit


@intrinsic
def take_sums(_: Any, sums: Any) -> Emitter:
    """Write the square out, row by row, and begin the next at zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        at = _address(context, builder, sums, args[0])
        for register, (row, column) in _QUARTERS:
            _issue(
                builder, "tilestored64", register, at(_HALF * (row * _LINE_BYTES + 4 * column)), _Number(_LINE_BYTES)
            )
            _issue(builder, "tilezero", register)

    return types.none(sums), emit


@intrinsic
def store_line(_: Any, right: Any, right_at: Any, first: Any, second: Any) -> Emitter:
    """Round two float values for each column, and write them as a line of a right block."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        at = _address(context, builder, right, *args[:2])
        for half, pair in enumerate(zip(*(cgutils.unpack_tuple(builder, side) for side in args[2:]), strict=True)):
            words = op.to_bf16_pairs(builder, *pair)
            builder.store(words, builder.bitcast(at(half * 4 * _HALF), words.type.as_pointer()), align=1)

    return types.none(right, types.int64, first, second), emit
