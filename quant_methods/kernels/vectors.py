"""Explicit LLVM vectors for numba kernels: the only module that knows about instructions.

A `Vectors` value is a fixed number of 8-lane registers. Kernels address arrays by flat element offset, with no bounds
check, and give a tuple of offsets to get one register for each. numba specialises on the length of that tuple, so one
loop body serves every tile shape. In arithmetic a scalar fills every lane, and the shorter operand repeats.

numpy lacks the narrow floats, so `flat` gives each an integer dtype, from which `load` and `store` tell the format.
"""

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

LANES = 8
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
_BF16, _FP16, _FP8 = types.uint16, types.int16, types.uint8
_I8, _I16, _I32, _HALF, _FLOAT = (
    ir.VectorType(element, LANES)
    for element in (ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.HalfType(), ir.FloatType())
)


def flat(tensor: torch.Tensor) -> Array:
    """The memory of a contiguous tensor, as the array that a kernel takes."""
    carrier = _CARRIERS.get(tensor.dtype)
    return (tensor.view(carrier) if carrier else tensor.detach()).numpy().reshape(-1, copy=False)


class Vectors(types.Type):
    def __init__(self, element: types.Type, count: int) -> None:
        self.element, self.count = element, count
        self.register = _FLOAT if element == types.float32 else _I32
        super().__init__(f"Vectors({element}, {count})")


@register_model(Vectors)
class _VectorsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vectors) -> None:
        super().__init__(manager, kind, ir.ArrayType(kind.register, kind.count))


def _shuffle(builder: Any, left: Any, right: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(ir.IntType(32), len(lanes))(list(lanes)))


def _fill(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, ir.IntType(32)(0))
    return _shuffle(builder, first, first, [0] * LANES)


def _call(builder: Any, name: str, result: Any, *args: Any, fastmath: tuple[str, ...] = ()) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args, fastmath=fastmath)


def _pointers(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """The addresses that the first three arguments name: an array, a position and a tuple of offsets from it."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    start = builder.gep(data, [context.cast(builder, args[1], signature.args[1], types.intp)])
    return [builder.gep(start, [offset]) for offset in cgutils.unpack_tuple(builder, args[2])]


def _write(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def _widen(builder: Any, stored: Any, dtype: Any) -> Any:
    if dtype == _BF16:
        return builder.bitcast(builder.shl(builder.zext(stored, _I32), _I32(16)), _FLOAT)
    if dtype == _FP16:
        return builder.fpext(builder.bitcast(stored, _HALF), _FLOAT)
    if dtype == _FP8:
        # Moved into FP16's fields, e4m3 reads as 2**-8 of its value, subnormals included.
        half = builder.and_(builder.shl(builder.sext(stored, _I16), _I16(7)), _I16(~0x4000))
        return builder.fmul(_widen(builder, half, _FP16), _FLOAT(256.0))
    return stored


def _drop_bits(builder: Any, value: Any, count: int) -> Any:
    """The bits of a float without the last `count`, rounded to nearest, ties to even."""
    bits = builder.bitcast(value, _I32)
    odd = builder.and_(builder.lshr(bits, _I32(count)), _I32(1))
    return builder.lshr(builder.add(builder.add(bits, odd), _I32((1 << count - 1) - 1)), _I32(count))


def _narrow(builder: Any, value: Any, dtype: Any) -> Any:
    if dtype == _BF16:
        return builder.trunc(_drop_bits(builder, value, 16), _I16)
    if dtype == _FP16:
        return builder.fptrunc(value, _HALF)
    if dtype == _FP8:
        value = builder.select(builder.fcmp_ordered("ord", value, value), value, _FLOAT(0.0))
        size = _call(builder, "llvm.fabs.v8f32", _FLOAT, value)
        size = builder.select(builder.fcmp_ordered("<", size, _FLOAT(448.0)), size, _FLOAT(448.0))
        normal = builder.sub(_drop_bits(builder, size, 20), _I32((127 - 7) << 3))
        subnormal = _nearest(builder, builder.fmul(size, _FLOAT(512.0)))
        code = builder.select(builder.fcmp_ordered("<", size, _FLOAT(2.0**-6)), subnormal, normal)
        sign = builder.and_(builder.lshr(builder.bitcast(value, _I32), _I32(24)), _I32(0x80))
        return builder.trunc(builder.or_(code, sign), _I8)
    return value


def _nearest(builder: Any, value: Any) -> Any:
    """Round to an integer below 2**22. Adding 1.5 * 2**23 leaves it in the low bits; `fptosi` is undefined on NaN."""
    shifted = builder.fadd(value, _FLOAT(1.5 * 2**23))
    return builder.sub(builder.bitcast(shifted, _I32), _I32(0x4B400000))


@intrinsic
def load(_: Any, array: Any, at: Any, offsets: Any) -> Emitter:
    """Eight elements from each offset. Every float format arrives as float32."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = ir.VectorType(context.get_data_type(array.dtype), LANES).as_pointer()
        pointers = [builder.bitcast(pointer, stored) for pointer in _pointers(context, builder, signature, args)]
        return cgutils.pack_array(builder, [_widen(builder, builder.load(p, align=1), array.dtype) for p in pointers])

    element = types.int32 if array.dtype == types.int32 else types.float32
    return Vectors(element, offsets.count)(array, at, offsets), emit


@intrinsic
def splat(_: Any, array: Any, at: Any, offsets: Any) -> Emitter:
    """One 32-bit element from each offset, in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointers = _pointers(context, builder, signature, args)
        return cgutils.pack_array(builder, [_fill(builder, builder.load(pointer)) for pointer in pointers])

    return Vectors(array.dtype, offsets.count)(array, at, offsets), emit


@intrinsic
def store(_: Any, array: Any, at: Any, offsets: Any, values: Any) -> Emitter:
    """Write an equal run of the registers to each offset. FP8 saturates at 448, and takes NaN as zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers, run = _pointers(context, builder, signature, args), values.count // offsets.count
        for i, value in enumerate(cgutils.unpack_tuple(builder, args[3])):
            pointer = builder.gep(pointers[i // run], [ir.IntType(64)(i % run * LANES)])
            _write(builder, pointer, _narrow(builder, value, array.dtype))

    return types.none(array, at, offsets, values), emit


@intrinsic
def store_pairs(_: Any, array: Any, at: Any, offsets: Any, values: Any) -> Emitter:
    """Write one register of integers as four words: word j holds lanes j and j + 4, in 16 bits each."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        short = builder.trunc(builder.extract_value(args[3], 0), _I16)
        (pointer,) = _pointers(context, builder, signature, args)
        _write(builder, pointer, _shuffle(builder, short, short, [0, 4, 1, 5, 2, 6, 3, 7]))

    return types.none(array, at, offsets, values), emit


@intrinsic
def prefetch(_: Any, array: Any, at: Any, offsets: Any) -> Emitter:
    """Ask for the cache line at each offset, which may lie outside the array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        read, keep, data = (ir.IntType(32)(flag) for flag in (0, 3, 1))
        for pointer in _pointers(context, builder, signature, args):
            address = builder.bitcast(pointer, cgutils.voidptr_t)
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, keep, data)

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
def zeros(_: Any, rows: Any, columns: Any) -> Emitter:
    """A float register for each pair of a row and a column."""
    result = Vectors(types.float32, rows.count * columns.count)
    return result(rows, columns), lambda context, *_: context.get_value_type(result)(None)


@intrinsic
def spread(_: Any, values: Any, columns: Any) -> Emitter:
    """Each register once for each column, so that `spread(rows, columns) * columns` is an outer product."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        registers = cgutils.unpack_tuple(builder, args[0])
        return cgutils.pack_array(builder, [register for register in registers for _ in range(columns.count)])

    return Vectors(values.element, values.count * columns.count)(values, columns), emit


@intrinsic
def sums(_: Any, values: Any) -> Emitter:
    """A tuple with the sum of each register's lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def total(register: Any) -> Any:
            if values.element == types.int32:
                return _call(builder, "llvm.vector.reduce.add.v8i32", ir.IntType(32), register)
            zero = ir.FloatType()(-0.0)
            return _call(builder, "llvm.vector.reduce.fadd.v8f32", zero.type, zero, register, fastmath=("reassoc",))

        return cgutils.pack_array(builder, [total(register) for register in cgutils.unpack_tuple(builder, args[0])])

    return types.UniTuple(values.element, values.count)(values), emit


@intrinsic
def fold(_: Any, values: Any) -> Emitter:
    """The sums of eight registers as the lanes of one, at a third of the cost of `sums`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        registers = cgutils.unpack_tuple(builder, args[0])
        neighbours, halves = ([0, 2, 8, 10, 4, 6, 12, 14], 1), ([0, 1, 2, 3, 8, 9, 10, 11], 4)
        for lanes, gap in (neighbours, neighbours, halves):
            registers = [
                builder.fadd(_shuffle(builder, a, b, lanes), _shuffle(builder, a, b, [lane + gap for lane in lanes]))
                for a, b in zip(registers[::2], registers[1::2], strict=True)
            ]
        return cgutils.pack_array(builder, registers)

    return Vectors(types.float32, 1)(values), emit


@intrinsic
def largest(_: Any, values: Any) -> Emitter:
    """The largest lane of all the registers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        top, *others = cgutils.unpack_tuple(builder, args[0])
        for other in others:
            top = _larger(context, builder, top, other)
        for gap in (4, 2, 1):
            top = _larger(context, builder, top, _shuffle(builder, top, top, [i ^ gap for i in range(LANES)]))
        return builder.extract_element(top, ir.IntType(32)(0))

    return types.float32(values), emit


def _unary(element: types.Type, operation: Callable[[Any, Any], Any]) -> Any:
    @intrinsic
    def apply(_: Any, values: Any) -> Emitter:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return cgutils.pack_array(builder, [operation(builder, r) for r in cgutils.unpack_tuple(builder, args[0])])

        return Vectors(element, values.count)(values), emit

    return apply


def _binary(operation: Callable[[Any, Any, Any, Any], Any]) -> Any:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Emitter:
        result = max((side for side in (left, right) if isinstance(side, Vectors)), key=lambda side: side.count)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            a, b = (
                cgutils.unpack_tuple(builder, value)
                if isinstance(side, Vectors)
                else [_fill(builder, context.cast(builder, value, side, result.element))]
                for value, side in zip(args, signature.args, strict=True)
            )
            pairs = [(a[i % len(a)], b[i % len(b)]) for i in range(result.count)]
            return cgutils.pack_array(builder, [operation(context, builder, *pair) for pair in pairs])

        return result(left, right), emit

    return apply


def _operator(functions: list[Any], on_integers: str, on_floats: str = "") -> None:
    def operation(context: Any, builder: Any, a: Any, b: Any) -> Any:
        if a.type == _FLOAT:
            return getattr(builder, on_floats)(a, b, flags=["contract"])
        return getattr(builder, on_integers)(a, b)

    apply = _binary(operation)

    def choose(left: Any, right: Any) -> Any:
        def implementation(left: Any, right: Any) -> Any:
            return apply(left, right)

        return implementation if isinstance(left, Vectors) or isinstance(right, Vectors) else None

    for function in functions:
        overload(function, jit_options={"forceinline": True})(choose)


def _larger(context: Any, builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _dot_pairs(context: Any, builder: Any, a: Any, b: Any) -> Any:
    _, _, features = context.codegen().magic_tuple()
    if "+avx2" in features:
        shorts = ir.VectorType(ir.IntType(16), 2 * LANES)
        return _call(builder, "llvm.x86.avx2.pmadd.wd", _I32, builder.bitcast(a, shorts), builder.bitcast(b, shorts))
    low = builder.mul(*(builder.ashr(builder.shl(side, _I32(16)), _I32(16)) for side in (a, b)))
    return builder.add(low, builder.mul(*(builder.ashr(side, _I32(16)) for side in (a, b))))


_operator([operator.add, operator.iadd], "add", "fadd")
_operator([operator.sub], "sub", "fsub")
_operator([operator.mul], "mul", "fmul")
_operator([operator.truediv], "sdiv", "fdiv")
_operator([operator.and_], "and_")
_operator([operator.lshift], "shl")
_operator([operator.rshift], "lshr")

maximum = _binary(_larger)
dot_pairs = _binary(_dot_pairs)  # Each lane is two int16: low * low + high * high.
to_integer = _unary(types.int32, _nearest)
to_float = _unary(types.float32, lambda builder, value: builder.sitofp(value, _FLOAT))
from_bits = _unary(types.float32, lambda builder, value: builder.bitcast(value, _FLOAT))


@inlined
def exp(x: Any) -> Any:
    """e**x to six digits. It is exactly zero below -88, and stays finite above 88."""
    power = maximum(-127.0, x * 1.4426950408889634)
    power = 0.0 - maximum(-127.0, 0.0 - power)
    whole = to_integer(power)
    r = (power - to_float(whole)) * 0.6931471805599453
    series = 1.0 + r * (1.0 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return series * from_bits((whole + 127) << 23)
