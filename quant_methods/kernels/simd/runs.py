"""Widens a cache's narrow floats in the fewest instructions, for kernels that would otherwise be bound by them.

A run is RUN neighbouring elements, in four wide registers. The lanes come in an order of the format's own, and count in
a unit of its own. A kernel puts its other operand into that order, or takes its sums out of it.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from quant_methods.kernels.simd import instructions as op
from quant_methods.kernels.simd.instructions import RUN, WIDE
from quant_methods.kernels.simd.vector_type import Emitter, Vectors
from quant_methods.kernels.simd.vectors import addresses

REGISTERS = tuple(range(0, RUN, WIDE))  # The offsets of a run's registers.


@intrinsic
def load(_: Any, array: Any, at: Any, offsets: Any) -> Emitter:
    """A run from each offset."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored_type = ir.VectorType(context.get_data_type(array.dtype), RUN)
        registers = []
        for pointer in addresses(context, builder, signature, args):
            stored = builder.load(builder.bitcast(pointer, stored_type.as_pointer()), align=1)
            registers += op.widen_run(builder, stored, array.dtype)
        return cgutils.pack_array(builder, registers)

    return Vectors(types.float32, len(REGISTERS) * offsets.count, WIDE)(array, at, offsets), emit


@intrinsic
def stage(_: Any, array: Any, at: Any, offsets: Any, out: Any, out_at: Any, out_offsets: Any) -> Emitter:
    """Copies the run of FP8 at each offset to `out`, as FP16. It keeps FP8's order and unit."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        sources = addresses(context, builder, signature, args)
        targets = addresses(context, builder, signature.replace(args=signature.args[3:]), args[3:])
        for source, target in zip(sources, targets, strict=True):
            stored = builder.load(builder.bitcast(source, op.integers(RUN, 8).as_pointer()), align=1)
            for i, register in enumerate(op.fp8_run_as_fp16(builder, stored)):
                op.store_unaligned(builder, builder.gep(target, [ir.IntType(64)(i * RUN // 2)]), register)

    return types.none(array, at, offsets, out, out_at, out_offsets), emit


@intrinsic
def unit_of(_: Any, array: Any) -> Emitter:
    """What a run from this array must be multiplied by."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return ir.FloatType()(op.unit_of_run(array.dtype))

    return types.float32(array), emit


@intrinsic
def prefetch(_: Any, array: Any, at: Any, offsets: Any) -> Emitter:
    """Asks for the run at each offset."""
    elements_in_line = 512 // array.dtype.bitwidth

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for pointer in addresses(context, builder, signature, args):
            for line in range(0, RUN, elements_in_line):
                op.prefetch(builder, builder.gep(pointer, [ir.IntType(64)(line)]))

    return types.none(array, at, offsets), emit


def _permute(builder: Any, run: Any, lanes: list[int]) -> Any:
    a, b, c, d = cgutils.unpack_tuple(builder, run)
    first_half = op.shuffle(builder, a, b, range(RUN // 2))
    second_half = op.shuffle(builder, c, d, range(RUN // 2))
    permuted = [op.shuffle(builder, first_half, second_half, lanes[at : at + WIDE]) for at in REGISTERS]
    return cgutils.pack_array(builder, permuted)


@intrinsic
def into_order_of(_: Any, array: Any, run: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _permute(builder, args[1], op.order_of_run(array.dtype))

    return run(array, run), emit


@intrinsic
def out_of_order_of(_: Any, array: Any, run: Any) -> Emitter:
    order = op.order_of_run(array.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _permute(builder, args[1], [order.index(element) for element in range(RUN)])

    return run(array, run), emit


@intrinsic
def add_products(_: Any, totals: Any, rows: Any, columns: Any) -> Emitter:
    """`totals` has a register for each run of `rows` and each run of `columns`, row by row. It gets their products."""
    size = len(REGISTERS)
    num_columns = columns.count // size

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums, row_registers, column_registers = (cgutils.unpack_tuple(builder, value) for value in args)
        for i, column_register in enumerate(column_registers):
            column, place = divmod(i, size)
            for row, row_register in enumerate(row_registers[place::size]):
                at = row * num_columns + column
                product = builder.fmul(row_register, column_register, flags=["contract"])
                sums[at] = builder.fadd(sums[at], product, flags=["contract"])
        return cgutils.pack_array(builder, sums)

    return totals(totals, rows, columns), emit
