"""Explicit LLVM vectors for numba kernels.

A `Vectors` value is a fixed number of registers, of `LANES` lanes or, from the `wide_` functions, of `WIDE`. Kernels
address arrays by flat element offset, with no bounds check, and give a tuple of offsets to get one register for each.
numba specialises on the length of that tuple, so one loop body serves every tile shape. In arithmetic a scalar fills
every lane, and the shorter operand repeats.

numpy lacks the narrow floats, so `flat` gives each an integer dtype, from which `load` and `store` tell the format.
"""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from quant_methods.kernels.simd import instructions as op
from quant_methods.kernels.simd.instructions import LANES, WIDE

ONE = (0,)

Array = np.ndarray
Offsets = tuple[int, ...]
Emitter = tuple[Any, Callable[..., Any]]

# numba's OpenMP layer binds to the runtime that torch has loaded, so that the two share one pool of threads.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]

serial = numba.njit(cache=True, nogil=True, error_model="numpy")
threaded = numba.njit(cache=True, nogil=True, error_model="numpy", parallel=True)
inlined = numba.njit(error_model="numpy", forceinline=True)

_CARRIERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16, torch.float8_e4m3fn: torch.uint8}


def flat(tensor: torch.Tensor) -> Array:
    """The memory of a contiguous tensor, as the array that a kernel takes."""
    carrier = _CARRIERS.get(tensor.dtype)
    return (tensor.view(carrier) if carrier else tensor.detach()).numpy().reshape(-1, copy=False)


class Vectors(types.Type):
    def __init__(self, element: types.Type, count: int, lanes: int) -> None:
        self.element, self.count, self.lanes = element, count, lanes
        self.register = op.floats(lanes) if element == types.float32 else op.integers(lanes)
        super().__init__(f"Vectors({element}, {count}, {lanes})")


@register_model(Vectors)
class _VectorsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vectors) -> None:
        super().__init__(manager, kind, ir.ArrayType(kind.register, kind.count))


def _pointers(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """The addresses that the first three arguments name: an array, a position and a tuple of offsets from it."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    start = builder.gep(data, [context.cast(builder, args[1], signature.args[1], types.intp)])
    return [builder.gep(start, [offset]) for offset in cgutils.unpack_tuple(builder, args[2])]


def _write(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def _sources(lanes: int) -> tuple[Any, Any, Any]:
    @intrinsic
    def load(_: Any, array: Any, at: Any, offsets: Any) -> Emitter:
        """A register from each offset. Every float format arrives as float32."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            stored = ir.VectorType(context.get_data_type(array.dtype), lanes).as_pointer()
            pointers = [builder.bitcast(pointer, stored) for pointer in _pointers(context, builder, signature, args)]
            registers = [op.widen(builder, builder.load(pointer, align=1), array.dtype) for pointer in pointers]
            return cgutils.pack_array(builder, registers)

        element = types.int32 if array.dtype == types.int32 else types.float32
        return Vectors(element, offsets.count, lanes)(array, at, offsets), emit

    @intrinsic
    def splat(_: Any, array: Any, at: Any, offsets: Any) -> Emitter:
        """One 32-bit element from each offset, in every lane."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointers = _pointers(context, builder, signature, args)
            return cgutils.pack_array(builder, [op.fill(builder, builder.load(pointer), lanes) for pointer in pointers])

        return Vectors(array.dtype, offsets.count, lanes)(array, at, offsets), emit

    @intrinsic
    def zeros(_: Any, rows: Any, columns: Any) -> Emitter:
        """A float register for each pair of a row and a column."""
        result = Vectors(types.float32, rows.count * columns.count, lanes)
        return result(rows, columns), lambda context, *_: context.get_value_type(result)(None)

    return load, splat, zeros


load, splat, zeros = _sources(LANES)
wide_load, wide_splat, wide_zeros = _sources(WIDE)


@intrinsic
def store(_: Any, array: Any, at: Any, offsets: Any, values: Any) -> Emitter:
    """Write an equal run of the registers to each offset. FP8 saturates at 448, and takes NaN as zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers, run = _pointers(context, builder, signature, args), values.count // offsets.count
        for i, value in enumerate(cgutils.unpack_tuple(builder, args[3])):
            pointer = builder.gep(pointers[i // run], [ir.IntType(64)(i % run * values.lanes)])
            _write(builder, pointer, op.narrow(builder, value, array.dtype))

    return types.none(array, at, offsets, values), emit


@intrinsic
def store_pairs(_: Any, array: Any, at: Any, offsets: Any, values: Any) -> Emitter:
    """Write one register of integers as four words: word j holds lanes j and j + 4, in 16 bits each."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        short = builder.trunc(builder.extract_value(args[3], 0), op.integers(LANES, 16))
        (pointer,) = _pointers(context, builder, signature, args)
        _write(builder, pointer, op.shuffle(builder, short, short, [0, 4, 1, 5, 2, 6, 3, 7]))

    return types.none(array, at, offsets, values), emit


@intrinsic
def prefetch(_: Any, array: Any, at: Any, offsets: Any) -> Emitter:
    """Ask L2 for the cache line at each offset, which may lie outside the array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        read, keep, data = (ir.IntType(32)(flag) for flag in (0, 2, 1))
        for pointer in _pointers(context, builder, signature, args):
            address = builder.bitcast(pointer, cgutils.voidptr_t)
            op.call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, keep, data)

    return types.none(array, at, offsets), emit


@intrinsic
def pointer_to(_: Any, address: Any) -> Emitter:
    """An address as the pointer that `numba.carray` takes."""
    return types.voidptr(address), lambda context, builder, _, args: builder.inttoptr(args[0], cgutils.voidptr_t)


@intrinsic
def _claim(_: Any, counter: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", data, ir.IntType(64)(1), "monotonic")

    return types.int64(counter), emit


@inlined
def new_counter() -> Array:
    return np.zeros(1, np.int64)


@inlined
def claimed(counter: Array, tasks: int) -> Iterator[int]:
    """The tasks that this thread wins. Threads share the counter, so that a slow one takes fewer."""
    task = _claim(counter)
    while task < tasks:
        yield task
        task = _claim(counter)


@intrinsic
def spread(_: Any, values: Any, columns: Any) -> Emitter:
    """Each register once for each column, so that `spread(rows, columns) * columns` is an outer product."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        registers = cgutils.unpack_tuple(builder, args[0])
        return cgutils.pack_array(builder, [register for register in registers for _ in range(columns.count)])

    return Vectors(values.element, values.count * columns.count, values.lanes)(values, columns), emit


@intrinsic
def sums(_: Any, values: Any) -> Emitter:
    """A tuple with the sum of each register's lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def total(register: Any) -> Any:
            if values.element == types.int32:
                return op.call(builder, f"llvm.vector.reduce.add.v{values.lanes}i32", ir.IntType(32), register)
            zero, name = ir.FloatType()(-0.0), f"llvm.vector.reduce.fadd.v{values.lanes}f32"
            return op.call(builder, name, zero.type, zero, register, fastmath=("reassoc",))

        return cgutils.pack_array(builder, [total(register) for register in cgutils.unpack_tuple(builder, args[0])])

    return types.UniTuple(values.element, values.count)(values), emit


@intrinsic
def halves_added(_: Any, values: Any) -> Emitter:
    """Each float register as one of `LANES` lanes, with the same sum."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.pack_array(builder, [op.halve(builder, r) for r in cgutils.unpack_tuple(builder, args[0])])

    return Vectors(types.float32, values.count, LANES)(values), emit


@intrinsic
def fold(_: Any, values: Any) -> Emitter:
    """The sums of each eight registers as the `LANES` of one, at a third of the cost of `sums`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def add(a: Any, b: Any, lanes: list[int], gap: int) -> Any:
            return builder.fadd(
                op.shuffle(builder, a, b, lanes), op.shuffle(builder, a, b, [lane + gap for lane in lanes])
            )

        def in_pairs(registers: list[Any], lanes: list[int], gap: int) -> list[Any]:
            return [add(a, b, lanes, gap) for a, b in zip(registers[::2], registers[1::2], strict=True)]

        width = values.lanes
        neighbours = [first + lane for first in range(0, width, 4) for lane in (0, 2, width, width + 2)]
        registers = in_pairs(in_pairs(cgutils.unpack_tuple(builder, args[0]), neighbours, 1), neighbours, 1)
        registers = [op.halve(builder, register) for register in registers]
        return cgutils.pack_array(builder, in_pairs(registers, [0, 1, 2, 3, 8, 9, 10, 11], 4))

    return Vectors(types.float32, values.count // 8, LANES)(values), emit


@intrinsic
def largest(_: Any, values: Any) -> Emitter:
    """The largest lane of all the registers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        top, *others = cgutils.unpack_tuple(builder, args[0])
        for other in others:
            top = op.larger(builder, top, other)
        for gap in (gap for gap in (8, 4, 2, 1) if gap < values.lanes):
            top = op.larger(builder, top, op.shuffle(builder, top, top, [i ^ gap for i in range(values.lanes)]))
        return builder.extract_element(top, ir.IntType(32)(0))

    return types.float32(values), emit


def _unary(element: types.Type, operation: Callable[[Any, Any], Any]) -> Any:
    @intrinsic
    def apply(_: Any, values: Any) -> Emitter:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return cgutils.pack_array(builder, [operation(builder, r) for r in cgutils.unpack_tuple(builder, args[0])])

        return Vectors(element, values.count, values.lanes)(values), emit

    return apply


def _binary(operation: Callable[[Any, Any, Any], Any]) -> Any:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Emitter:
        result = max((side for side in (left, right) if isinstance(side, Vectors)), key=lambda side: side.count)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            a, b = (
                cgutils.unpack_tuple(builder, value)
                if isinstance(side, Vectors)
                else [op.fill(builder, context.cast(builder, value, side, result.element), result.lanes)]
                for value, side in zip(args, signature.args, strict=True)
            )
            pairs = [(a[i % len(a)], b[i % len(b)]) for i in range(result.count)]
            return cgutils.pack_array(builder, [operation(builder, *pair) for pair in pairs])

        return result(left, right), emit

    return apply


def _operator(functions: list[Any], on_integers: str, on_floats: str = "") -> None:
    def operation(builder: Any, a: Any, b: Any) -> Any:
        if a.type.element == ir.FloatType():
            return getattr(builder, on_floats)(a, b, flags=["contract"])
        return getattr(builder, on_integers)(a, b)

    apply = _binary(operation)

    def choose(left: Any, right: Any) -> Any:
        def implementation(left: Any, right: Any) -> Any:
            return apply(left, right)

        return implementation if isinstance(left, Vectors) or isinstance(right, Vectors) else None

    for function in functions:
        overload(function, jit_options={"forceinline": True})(choose)


@intrinsic
def add_pairs(_: Any, totals: Any, rows: Any, columns: Any) -> Emitter:
    """Adds an outer product of wide words, each two numbers: low * low + high * high.

    They are int16 if the totals are integers, and otherwise BF16, which needs `HAS_BF16_DOT`.
    """
    add = op.add_short_pairs if totals.element == types.int32 else op.add_bf16_pairs

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        before, *sides = (cgutils.unpack_tuple(builder, value) for value in args)
        parts = zip(before, itertools.product(*sides), strict=True)
        return cgutils.pack_array(builder, [add(builder, total, *pair) for total, pair in parts])

    return totals(totals, rows, columns), emit


_operator([operator.add, operator.iadd], "add", "fadd")
_operator([operator.sub], "sub", "fsub")
_operator([operator.mul], "mul", "fmul")
_operator([operator.truediv], "sdiv", "fdiv")
_operator([operator.and_], "and_")
_operator([operator.lshift], "shl")
_operator([operator.rshift], "lshr")

maximum = _binary(op.larger)
to_integer = _unary(types.int32, op.nearest)
to_float = _unary(types.float32, lambda builder, value: builder.sitofp(value, op.floats(value.type.count)))
from_bits = _unary(types.float32, lambda builder, value: builder.bitcast(value, op.floats(value.type.count)))


@inlined
def exp(x: Any) -> Any:
    """e**x to six digits. It is exactly zero below -88, and stays finite above 88."""
    power = maximum(-127.0, x * 1.4426950408889634)
    power = 0.0 - maximum(-127.0, 0.0 - power)
    whole = to_integer(power)
    r = (power - to_float(whole)) * 0.6931471805599453
    series = 1.0 + r * (1.0 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return series * from_bits((whole + 127) << 23)
