"""LLVM code for single registers: the only module that finds out which instructions this processor has."""

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features

_FEATURES = (get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES).split(",")

LANES = 8
WIDE = 16 if "+avx512bw" in _FEATURES else LANES  # With 16 lanes come 32 registers, and so larger tiles.
HAS_BF16_DOT = WIDE > LANES and "+avx512bf16" in _FEATURES
HAS_AMX = HAS_BF16_DOT and "+amx-bf16" in _FEATURES

_BF16, _FP16, _FP8 = types.uint16, types.int16, types.uint8  # As `vectors.flat` gives them.


def integers(lanes: int, bits: int = 32) -> Any:
    return ir.VectorType(ir.IntType(bits), lanes)


def floats(lanes: int) -> Any:
    return ir.VectorType(ir.FloatType(), lanes)


def _halves(lanes: int) -> Any:
    return ir.VectorType(ir.HalfType(), lanes)


def shuffle(builder: Any, left: Any, right: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(ir.IntType(32), len(lanes))(list(lanes)))


def fill(builder: Any, scalar: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, ir.IntType(32)(0))
    return shuffle(builder, first, first, [0] * lanes)


def call(builder: Any, name: str, result: Any, *args: Any, fastmath: tuple[str, ...] = ()) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args, fastmath=fastmath)


def larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def halve(builder: Any, register: Any) -> Any:
    """A float register as `LANES` lanes with the same sum."""
    if register.type.count == LANES:
        return register
    return builder.fadd(*(shuffle(builder, register, register, range(i, i + LANES)) for i in (0, LANES)))


def widen(builder: Any, stored: Any, dtype: Any) -> Any:
    lanes = stored.type.count
    words, shorts, wide = integers(lanes), integers(lanes, 16), floats(lanes)
    if dtype == _BF16:
        return builder.bitcast(builder.shl(builder.zext(stored, words), words(16)), wide)
    if dtype == _FP16:
        return builder.fpext(builder.bitcast(stored, _halves(lanes)), wide)
    if dtype == _FP8:
        # Moved into FP16's fields, e4m3 reads as 2**-8 of its value, subnormals included.
        half = builder.and_(builder.shl(builder.sext(stored, shorts), shorts(7)), shorts(~0x4000))
        return builder.fmul(widen(builder, half, _FP16), wide(256.0))
    return stored


def _drop_bits(builder: Any, value: Any, count: int) -> Any:
    """The bits of a float without the last `count`, rounded to nearest, ties to even."""
    bits = builder.bitcast(value, words := integers(value.type.count))
    odd = builder.and_(builder.lshr(bits, words(count)), words(1))
    return builder.lshr(builder.add(builder.add(bits, odd), words((1 << count - 1) - 1)), words(count))


def narrow(builder: Any, value: Any, dtype: Any) -> Any:
    lanes, wide = value.type.count, value.type
    if dtype == _BF16:
        return builder.trunc(_drop_bits(builder, value, 16), integers(lanes, 16))
    if dtype == _FP16:
        return builder.fptrunc(value, _halves(lanes))
    if dtype == _FP8:
        words = integers(lanes)
        value = builder.select(builder.fcmp_ordered("ord", value, value), value, wide(0.0))
        size = call(builder, f"llvm.fabs.v{lanes}f32", wide, value)
        size = builder.select(builder.fcmp_ordered("<", size, wide(448.0)), size, wide(448.0))
        normal = builder.sub(_drop_bits(builder, size, 20), words((127 - 7) << 3))
        subnormal = nearest(builder, builder.fmul(size, wide(512.0)))
        code = builder.select(builder.fcmp_ordered("<", size, wide(2.0**-6)), subnormal, normal)
        sign = builder.and_(builder.lshr(builder.bitcast(value, words), words(24)), words(0x80))
        return builder.trunc(builder.or_(code, sign), integers(lanes, 8))
    return value


def nearest(builder: Any, value: Any) -> Any:
    """Round to an integer below 2**22. Adding 1.5 * 2**23 leaves it in the low bits; `fptosi` is undefined on NaN."""
    shifted, words = builder.fadd(value, value.type(1.5 * 2**23)), integers(value.type.count)
    return builder.sub(builder.bitcast(shifted, words), words(0x4B400000))


def add_short_pairs(builder: Any, total: Any, a: Any, b: Any) -> Any:
    words, shorts = a.type, integers(2 * a.type.count, 16)
    if WIDE > LANES and "+avx512vnni" in _FEATURES:
        return call(builder, "llvm.x86.avx512.vpdpwssd.512", words, total, a, b)
    if "+avx2" in _FEATURES:
        name = "llvm.x86.avx512.pmaddw.d.512" if WIDE > LANES else "llvm.x86.avx2.pmadd.wd"
        return builder.add(total, call(builder, name, words, builder.bitcast(a, shorts), builder.bitcast(b, shorts)))
    low = builder.mul(*(builder.ashr(builder.shl(side, words(16)), words(16)) for side in (a, b)))
    return builder.add(builder.add(total, low), builder.mul(*(builder.ashr(side, words(16)) for side in (a, b))))


class _Bfloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloat)

    def __hash__(self) -> int:
        return hash(_Bfloat)


def add_bf16_pairs(builder: Any, total: Any, a: Any, b: Any) -> Any:
    sides = (builder.bitcast(side, ir.VectorType(_Bfloat(), 2 * WIDE)) for side in (a, b))
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *sides)


def to_bf16_pairs(builder: Any, low: Any, high: Any) -> Any:
    both = call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(_Bfloat(), 2 * WIDE), high, low)
    both = builder.bitcast(both, integers(2 * WIDE, 16))
    return shuffle(builder, both, both, [lane + half for lane in range(WIDE) for half in (0, WIDE)])
