"""Explicit LLVM vectors for numba kernels.

A value is a fixed number of registers, of `LANES` lanes or, from the `wide_` functions, of `WIDE`. In arithmetic a
scalar fills every lane, and the operand with fewer registers repeats.

Kernels take flat arrays, and no bound is checked. An access names an array, a position `at` in it, and a tuple of
offsets from there, all in elements, and has one register for each offset:

    rows = v.load(x, k, (0, depth))     # Two registers: x[k : k + 8] and x[k + depth : k + depth + 8].
    v.store(out, k, ONE, rows * 2.0)    # Both, one after the other, to out[k : k + 16].

numba compiles a function anew for each length of such a tuple, so one loop body serves every shape of tile.

numpy lacks the narrow floats, so `flat` gives each an integer dtype, from which `load` and `store` tell the format.
"""

import itertools
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from quant_methods.kernels.simd import instructions as op
from quant_methods.kernels.simd.instructions import LANES, WIDE
from quant_methods.kernels.simd.vector_type import Emitter, Vectors, binary, map_registers, unary

Array = np.ndarray
Offsets = tuple[int, ...]

ONE = (0,)  # The offsets of a single register.

# numba's OpenMP layer binds to the runtime that torch has loaded, so that the two share their threads.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]

# The decorators of a kernel on one thread, of a kernel that has a `numba.prange`, and of a kernel's helper. numba's
# cache notices a change only in the kernel's own file.
serial = numba.njit(cache=True, nogil=True, error_model="numpy")
threaded = numba.njit(cache=True, nogil=True, error_model="numpy", parallel=True)
inlined = numba.njit(error_model="numpy", forceinline=True)
# As `serial`, for a kernel that makes no array. Counting the references to a tuple of arrays can take half of its time.
uncounted = numba.njit(cache=True, nogil=True, error_model="numpy", _nrt=False)

_INTEGER_DTYPES = {torch.bfloat16: torch.uint16, torch.float16: torch.int16, torch.float8_e4m3fn: torch.uint8}


def flat(tensor: torch.Tensor) -> Array:
    """The memory of a contiguous tensor, as the array that a kernel takes."""
    integer_dtype = _INTEGER_DTYPES.get(tensor.dtype)
    tensor = tensor.detach() if integer_dtype is None else tensor.view(integer_dtype)
    return tensor.numpy().reshape(-1, copy=False)


# Memory.


def addresses(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """The addresses that an intrinsic's first three arguments name: an array, a position and offsets from it."""
    array, at, offsets = args[:3]
    array_type, at_type = signature.args[:2]
    data = context.make_array(array_type)(context, builder, array).data
    start = builder.gep(data, [context.cast(builder, at, at_type, types.intp)])
    return [builder.gep(start, [offset]) for offset in cgutils.unpack_tuple(builder, offsets)]


def _intrinsics_of_width(lanes: int) -> tuple[Any, Any, Any]:
    """`load`, `splat` and `zeros`, for registers of so many lanes."""

    @intrinsic
    def load(_: Any, array: Any, at: Any, offsets: Any) -> Emitter:
        """A register from each offset. Every float format arrives as float32, and int8 as int32."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            stored_type = ir.VectorType(context.get_data_type(array.dtype), lanes)
            registers = []
            for pointer in addresses(context, builder, signature, args):
                stored = builder.load(builder.bitcast(pointer, stored_type.as_pointer()), align=1)
                registers.append(op.widen(builder, stored, array.dtype))
            return cgutils.pack_array(builder, registers)

        element = types.int32 if array.dtype in (types.int32, types.int8) else types.float32
        return Vectors(element, offsets.count, lanes)(array, at, offsets), emit

    @intrinsic
    def splat(_: Any, array: Any, at: Any, offsets: Any) -> Emitter:
        """A register from each offset, with the one 32-bit element that is there in every lane."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointers = addresses(context, builder, signature, args)
            return cgutils.pack_array(builder, [op.fill(builder, builder.load(pointer), lanes) for pointer in pointers])

        return Vectors(array.dtype, offsets.count, lanes)(array, at, offsets), emit

    @intrinsic
    def zeros(_: Any, rows: Any, columns: Any) -> Emitter:
        """A float register for each pair of a row and a column. Only the lengths of the two tuples matter."""
        result = Vectors(types.float32, rows.count * columns.count, lanes)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return context.get_value_type(result)(None)

        return result(rows, columns), emit

    return load, splat, zeros


load, splat, zeros = _intrinsics_of_width(LANES)
wide_load, wide_splat, wide_zeros = _intrinsics_of_width(WIDE)


@intrinsic
def store(_: Any, array: Any, at: Any, offsets: Any, values: Any) -> Emitter:
    """Write an equal run of the registers to each offset. FP8 saturates at 448, and takes NaN as zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = addresses(context, builder, signature, args)
        run_length = values.count // offsets.count
        for i, register in enumerate(cgutils.unpack_tuple(builder, args[-1])):
            run, place = divmod(i, run_length)
            pointer = builder.gep(pointers[run], [ir.IntType(64)(place * values.lanes)])
            op.store_unaligned(builder, pointer, op.narrow(builder, register, array.dtype))

    return types.none(array, at, offsets, values), emit


@intrinsic
def store_dealt(_: Any, array: Any, at: Any, offsets: Any, values: Any, words: Any) -> Emitter:
    """Deal one register's integers out, like cards, among as many 32-bit words as the tuple `words` is long."""
    num_words = words.count

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        register = builder.extract_value(args[3], 0)
        narrowed = builder.trunc(register, op.integers(LANES, 32 * num_words // LANES))
        order = [lane for word in range(num_words) for lane in range(word, LANES, num_words)]
        (pointer,) = addresses(context, builder, signature, args)
        op.store_unaligned(builder, pointer, op.shuffle(builder, narrowed, narrowed, order))

    return types.none(array, at, offsets, values, words), emit


@intrinsic
def prefetch(_: Any, array: Any, at: Any, offsets: Any) -> Emitter:
    """Ask L2 for the cache line at each offset, which may lie outside the array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for pointer in addresses(context, builder, signature, args):
            op.prefetch(builder, pointer)

    return types.none(array, at, offsets), emit


@intrinsic
def element(_: Any, array: Any, at: Any) -> Emitter:
    """array[at], without numba's test for a negative index."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        return builder.load(builder.gep(data, [args[1]]))

    return array.dtype(array, types.intp), emit


@intrinsic
def pointer_to(_: Any, address: Any) -> Emitter:
    """An address as the pointer that `numba.carray` takes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], cgutils.voidptr_t)

    return types.voidptr(address), emit


@inlined
def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


# Outer products, with a register for each row and column, row by row.


@intrinsic
def spread(_: Any, values: Any, columns: Any) -> Emitter:
    """Each register once for each column, so that `spread(rows, columns) * columns` is an outer product."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        repeated = []
        for register in cgutils.unpack_tuple(builder, args[0]):
            repeated += [register] * columns.count
        return cgutils.pack_array(builder, repeated)

    return Vectors(values.element, values.count * columns.count, values.lanes)(values, columns), emit


def _adding_products(add: Callable[..., Any], totals: Any, rows: Any, columns: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total_registers, row_registers, column_registers = (cgutils.unpack_tuple(builder, value) for value in args)
        factors = itertools.product(row_registers, column_registers)
        results = []
        for total, (row, column) in zip(total_registers, factors, strict=True):
            results.append(add(builder, total, row, column))
        return cgutils.pack_array(builder, results)

    return totals(totals, rows, columns), emit


@intrinsic
def add_pairs(_: Any, totals: Any, rows: Any, columns: Any) -> Emitter:
    """`totals` plus an outer product of wide registers in which a lane holds two numbers: low * low + high * high.

    The numbers are int16 if the totals are integers. Otherwise they are BF16, which needs `HAS_BF16_DOT`.
    """
    add = op.add_int16_pairs if totals.element == types.int32 else op.add_bf16_pairs
    return _adding_products(add, totals, rows, columns)


@intrinsic
def add_quads(_: Any, totals: Any, rows: Any, columns: Any) -> Emitter:
    """Likewise for four bytes in a lane, which are signed in `rows`. See `instructions.add_byte_quads`."""
    return _adding_products(op.add_byte_quads, totals, rows, columns)


sum_of_quads = unary(types.int32, op.sum_of_byte_quads)


# Across lanes.


@intrinsic
def unzip(_: Any, values: Any) -> Emitter:
    """The even lanes of all the registers, and the odd ones."""
    half = Vectors(values.element, values.count // 2, values.lanes)
    result = types.UniTuple(half, 2)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        registers = cgutils.unpack_tuple(builder, args[0])
        pairs = list(zip(registers[::2], registers[1::2], strict=True))
        halves = []
        for parity in (0, 1):
            lanes = range(parity, 2 * values.lanes, 2)
            halves.append(cgutils.pack_array(builder, [op.shuffle(builder, a, b, lanes) for a, b in pairs]))
        return context.make_tuple(builder, result, halves)

    return result(values), emit


@intrinsic
def sums(_: Any, values: Any) -> Emitter:
    """A tuple with the sum of each register's lanes."""

    def sum_lanes(builder: Any, register: Any) -> Any:
        if values.element == types.int32:
            return op.call(builder, f"llvm.vector.reduce.add.v{values.lanes}i32", ir.IntType(32), register)
        name = f"llvm.vector.reduce.fadd.v{values.lanes}f32"
        start = ir.FloatType()(-0.0)  # Adding this changes no number, so LLVM leaves it out.
        return op.call(builder, name, ir.FloatType(), start, register, fastmath=("reassoc",))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return map_registers(builder, sum_lanes, args[0])

    return types.UniTuple(values.element, values.count)(values), emit


@intrinsic
def added(_: Any, values: Any) -> Emitter:
    """The sum of the registers, lane by lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.pack_array(builder, [reduce(partial(op.add, builder), cgutils.unpack_tuple(builder, args[0]))])

    return Vectors(values.element, 1, values.lanes)(values), emit


@intrinsic
def halves_added(_: Any, values: Any) -> Emitter:
    """Each float register as one of `LANES` lanes, with the same sum."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return map_registers(builder, op.add_halves, args[0])

    return Vectors(types.float32, values.count, LANES)(values), emit


@intrinsic
def split(_: Any, values: Any) -> Emitter:
    """Each register as two of half the lanes, so that `store` can write them apart."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        registers = cgutils.unpack_tuple(builder, args[0])
        return cgutils.pack_array(builder, [half for register in registers for half in op.halves(builder, register)])

    return Vectors(values.element, 2 * values.count, values.lanes // 2)(values), emit


@intrinsic
def joined(_: Any, left: Any, right: Any) -> Emitter:
    """The registers of both, as one value."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.pack_array(
            builder, [register for side in args for register in cgutils.unpack_tuple(builder, side)]
        )

    return Vectors(left.element, left.count + right.count, left.lanes)(left, right), emit


@intrinsic
def zip_int16(_: Any, left: Any, right: Any) -> Emitter:
    """`instructions.zip_int16` of two single registers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b = (builder.extract_value(value, 0) for value in args)
        return cgutils.pack_array(builder, op.zip_int16(builder, a, b))

    return Vectors(types.int32, 2, left.lanes)(left, right), emit


def _merge_pairs(builder: Any, registers: list[Any], lanes: list[int], gap: int) -> list[Any]:
    """Make one register of every two: the given lanes of the two, plus the lanes that lie `gap` further on."""
    further_lanes = [lane + gap for lane in lanes]
    merged = []
    for a, b in zip(registers[::2], registers[1::2], strict=True):
        merged.append(op.add(builder, op.shuffle(builder, a, b, lanes), op.shuffle(builder, a, b, further_lanes)))
    return merged


@intrinsic
def fold(_: Any, values: Any) -> Emitter:
    """The sums of every eight registers, as the lanes of one. It takes a third of the time of `sums`."""
    # Both take the first two of every four lanes. To add neighbours, LLVM would use `haddps`, which is slow on AMD.
    alternating = []
    in_twos = []
    for run in range(0, values.lanes, 4):
        alternating += [run, values.lanes + run, run + 1, values.lanes + run + 1]
        in_twos += [run, run + 1, values.lanes + run, values.lanes + run + 1]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        registers = cgutils.unpack_tuple(builder, args[0])
        registers = _merge_pairs(builder, registers, alternating, gap=2)
        registers = _merge_pairs(builder, registers, in_twos, gap=2)
        # Each run now holds a partial sum of each of four registers, and it remains to add the runs.
        registers = [op.add_halves(builder, register) for register in registers]
        registers = _merge_pairs(builder, registers, [0, 1, 2, 3, 8, 9, 10, 11], gap=4)
        return cgutils.pack_array(builder, registers)

    return Vectors(values.element, values.count // 8, LANES)(values), emit


@intrinsic
def largest(_: Any, values: Any) -> Emitter:
    """The largest lane of all the float registers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result, *others = cgutils.unpack_tuple(builder, args[0])
        for other in others:
            result = op.larger(builder, result, other)
        gap = values.lanes // 2
        while gap:  # Each lane meets the one that is `gap` away, until all hold the largest.
            swapped = op.shuffle(builder, result, result, [lane ^ gap for lane in range(values.lanes)])
            result = op.larger(builder, result, swapped)
            gap //= 2
        return builder.extract_element(result, ir.IntType(32)(0))

    return types.float32(values), emit


# Lane by lane. `vector_type` defines the operators: + - * / & << >>.

maximum = binary(op.larger)
minimum = binary(op.smaller)
nan_to_zero = unary(types.float32, op.nan_to_zero)
to_integer = unary(types.int32, op.nearest_integer)
to_float = unary(types.float32, lambda builder, value: builder.sitofp(value, op.floats(value.type.count)))
from_bits = unary(types.float32, lambda builder, value: builder.bitcast(value, op.floats(value.type.count)))
# The signed nibbles of each int16, from the lowest up.
nibble_0, nibble_1, nibble_2, nibble_3 = (unary(types.int32, partial(op.signed_nibble, nibble=i)) for i in range(4))

_LOG2_E = 1.4426950408889634
_LN_2 = 0.6931471805599453


@inlined
def clamp(x: Any, lowest: float, highest: float) -> Any:
    return minimum(highest, maximum(lowest, x))


@inlined
def exp(x: Any) -> Any:
    """e**x to six digits, as 2**whole * e**r. It is exactly zero below -88, and stays finite above 88."""
    power = clamp(x * _LOG2_E, -127.0, 127.0)
    whole = to_integer(power)
    r = (power - to_float(whole)) * _LN_2
    taylor_series = 1.0 + r * (1.0 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return taylor_series * from_bits((whole + 127) << 23)  # This writes `whole` into a float32's exponent.
