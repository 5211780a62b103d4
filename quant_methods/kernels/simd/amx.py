"""Intel's matrix units, as one operation: a square of float32 sums gains the product of two BF16 operands.

The left operand is `SIDE` plain rows of `SIDE` values. The right one is `SIDE / 2` lines of `SIDE` words, in which a
word holds two neighbours from one column. A thread calls `acquire` first and `release` last.

AMX has eight tile registers, each of 16 rows of 64 bytes. The sums take four, and each operand takes two.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from quant_methods.kernels.simd import instructions as op
from quant_methods.kernels.simd.vector_type import Emitter

USABLE = op.HAS_AMX and torch.cpu._init_amx()  # Linux wants each process to ask.
SIDE = 32

_REGISTER_ROWS = 16
_REGISTER_ROW_BYTES = 64
_LINE_BYTES = 4 * SIDE  # A line of the right operand, or a row of sums.

# For each register of sums, the half of the square's rows and the half of its columns that it holds.
_SUM_REGISTERS = {0: (0, 0), 1: (0, 1), 2: (1, 0), 3: (1, 1)}
_LEFT_REGISTERS = (4, 5)  # For the two halves of the rows.
_RIGHT_REGISTERS = (6, 7)  # For the two halves of the columns.

# The 64 bytes that the instruction LDTILECFG reads.
TILE_CONFIG = np.zeros(64, np.uint8)
TILE_CONFIG[0] = 1  # The palette.
TILE_CONFIG[16:32:2] = _REGISTER_ROW_BYTES  # 16 bits for each register.
TILE_CONFIG[48:56] = _REGISTER_ROWS  # 8 bits for each register.

_int64 = ir.IntType(64)


def _issue(builder: Any, name: str, *operands: Any) -> None:
    """Emit one AMX instruction. A Python int among the operands names a tile register."""
    values = [ir.IntType(8)(operand) if isinstance(operand, int) else operand for operand in operands]
    op.call(builder, f"llvm.x86.{name}", ir.VoidType(), *values)


def _byte_pointer(context: Any, builder: Any, array_type: Any, array: Any, at: Any) -> Any:
    """The address of an array's element, as a pointer to which `gep` adds bytes."""
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [at]), cgutils.voidptr_t)


@intrinsic
def acquire(_: Any, tile_config: Any) -> Emitter:
    """Set this thread's tile registers up, at zero. The argument is `TILE_CONFIG`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _issue(builder, "ldtilecfg", _byte_pointer(context, builder, tile_config, args[0], _int64(0)))

    return types.none(tile_config), emit


@intrinsic
def release(_: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _issue(builder, "tilerelease")

    return types.none(), emit


@intrinsic
def add_product(_: Any, left: Any, left_at: Any, right: Any, right_at: Any, left_row_bytes: Any) -> Emitter:
    """Add to the square the product of the operands that start at `left[left_at]` and `right[right_at]`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        left_array, left_index, right_array, right_index, row_bytes = args
        left_start = _byte_pointer(context, builder, left, left_array, left_index)
        right_start = _byte_pointer(context, builder, right, right_array, right_index)
        for half in (0, 1):
            left_half = builder.gep(left_start, [builder.mul(row_bytes, _int64(half * _REGISTER_ROWS))])
            _issue(builder, "tileloadd64", _LEFT_REGISTERS[half], left_half, row_bytes)
            right_half = builder.gep(right_start, [_int64(half * _REGISTER_ROW_BYTES)])
            _issue(builder, "tileloadd64", _RIGHT_REGISTERS[half], right_half, _int64(_LINE_BYTES))
        for register, (row_half, column_half) in _SUM_REGISTERS.items():
            _issue(builder, "tdpbf16ps", register, _LEFT_REGISTERS[row_half], _RIGHT_REGISTERS[column_half])

    return types.none(left, types.int64, right, types.int64, types.int64), emit


@intrinsic
def take_sums(_: Any, sums: Any) -> Emitter:
    """Write the square out, row by row, and begin the next at zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start = _byte_pointer(context, builder, sums, args[0], _int64(0))
        for register, (row_half, column_half) in _SUM_REGISTERS.items():
            offset = row_half * _REGISTER_ROWS * _LINE_BYTES + column_half * _REGISTER_ROW_BYTES
            _issue(builder, "tilestored64", register, builder.gep(start, [_int64(offset)]), _int64(_LINE_BYTES))
            _issue(builder, "tilezero", register)

    return types.none(sums), emit


@intrinsic
def store_line(_: Any, right: Any, right_at: Any, first: Any, second: Any) -> Emitter:
    """Round each column's two neighbours, given in two wide registers each, and write a line of a right operand."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        right_array, right_index, first_value, second_value = args
        start = _byte_pointer(context, builder, right, right_array, right_index)
        first_halves = cgutils.unpack_tuple(builder, first_value)
        second_halves = cgutils.unpack_tuple(builder, second_value)
        for half, (low, high) in enumerate(zip(first_halves, second_halves, strict=True)):
            words = op.to_bf16_pairs(builder, low, high)
            op.store_unaligned(builder, builder.gep(start, [_int64(half * _REGISTER_ROW_BYTES)]), words)

    return types.none(right, types.int64, first, second), emit
