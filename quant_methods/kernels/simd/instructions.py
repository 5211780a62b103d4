"""LLVM code for single registers. This is the only module that finds out which instructions the processor has.

These functions run while numba compiles a kernel. Each takes llvmlite's builder, emits a few instructions with it, and
returns the register that will hold the result.
"""

from collections.abc import Sequence
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features

_FEATURES = (get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES).split(",")

LANES = 8  # The 32-bit lanes of an ordinary register.
WIDE = 16 if "+avx512bw" in _FEATURES else LANES  # With 16 lanes come 32 registers, and so larger tiles.
HAS_BF16_DOT = WIDE > LANES and "+avx512bf16" in _FEATURES
HAS_AMX = HAS_BF16_DOT and "+amx-bf16" in _FEATURES
_HAS_VNNI = WIDE > LANES and "+avx512vnni" in _FEATURES
RUN = 4 * WIDE  # As many elements as a wide register has bytes.

# numpy lacks the narrow floats, so `vectors.flat` gives each of them an integer dtype.
_BF16 = types.uint16
_FP16 = types.int16
_FP8 = types.uint8

# Shifted into FP16's fields, e4m3 reads as its value over a unit, subnormals included. The shift leaves a copy of the
# sign in the exponent's top bit, which a mask clears.
_FP8_SHIFT = 7
_FP8_MASK = ~0x4000
_FP8_UNIT = 256.0
_FP8_MAX = 448.0
_FP8_MIN_NORMAL = 2.0**-6
_FP8_SUBNORMAL_STEP = 2.0**-9


def integers(lanes: int, bits: int = 32) -> ir.VectorType:
    return ir.VectorType(ir.IntType(bits), lanes)


def floats(lanes: int) -> ir.VectorType:
    return ir.VectorType(ir.FloatType(), lanes)


def _fp16s(lanes: int) -> ir.VectorType:
    return ir.VectorType(ir.HalfType(), lanes)


def shuffle(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, lanes: Sequence[int]) -> ir.Value:
    """The given lanes of two registers, where those of `right` are numbered on from those of `left`."""
    return builder.shuffle_vector(left, right, integers(len(lanes))(list(lanes)))


def fill(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    """A register with the scalar in every lane."""
    zeros = ir.VectorType(scalar.type, lanes)(None)
    in_first_lane = builder.insert_element(zeros, scalar, ir.IntType(32)(0))
    return shuffle(builder, in_first_lane, in_first_lane, [0] * lanes)


def call(
    builder: ir.IRBuilder, name: str, result_type: ir.Type, *args: Any, fastmath: tuple[str, ...] = ()
) -> ir.Value:
    """Call one of LLVM's intrinsics."""
    signature = ir.FunctionType(result_type, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, args, fastmath=fastmath)


def store_unaligned(builder: ir.IRBuilder, pointer: ir.Value, register: ir.Value) -> None:
    builder.store(register, builder.bitcast(pointer, register.type.as_pointer()), align=1)


def prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    for_reading = ir.IntType(32)(0)
    into_l2 = ir.IntType(32)(2)
    as_data = ir.IntType(32)(1)
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, into_l2, as_data)


def larger(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """The larger float in each lane. It is that of `b` if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def smaller(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def nan_to_zero(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("ord", value, value), value, value.type(0.0))


def halves(builder: ir.IRBuilder, register: ir.Value) -> list[ir.Value]:
    lanes = register.type.count
    return [shuffle(builder, register, register, half) for half in (range(lanes // 2), range(lanes // 2, lanes))]


def add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.fadd(a, b) if a.type.element == ir.FloatType() else builder.add(a, b)


def add_halves(builder: ir.IRBuilder, register: ir.Value) -> ir.Value:
    """A register as `LANES` lanes with the same sum."""
    return register if register.type.count == LANES else add(builder, *halves(builder, register))


def widen(builder: ir.IRBuilder, stored: ir.Value, dtype: types.Type) -> ir.Value:
    """A register loaded from an array of `dtype`, as float32 if that stands for a narrow float."""
    lanes = stored.type.count
    if dtype == types.int8:
        return builder.sext(stored, integers(lanes))
    if dtype == _BF16:  # It is the upper half of a float32.
        words = integers(lanes)
        return builder.bitcast(builder.shl(builder.zext(stored, words), words(16)), floats(lanes))
    if dtype == _FP16:
        return builder.fpext(builder.bitcast(stored, _fp16s(lanes)), floats(lanes))
    if dtype == _FP8:
        shorts = integers(lanes, 16)
        as_fp16 = builder.and_(builder.shl(builder.sext(stored, shorts), shorts(_FP8_SHIFT)), shorts(_FP8_MASK))
        return builder.fmul(widen(builder, as_fp16, _FP16), floats(lanes)(_FP8_UNIT))
    return stored


def _products_of_byte_pairs(builder: ir.IRBuilder, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    """An int16 for each two bytes of two wide registers: the sum of their two products. It needs AVX2."""
    name = "llvm.x86.avx512.pmaddubs.w.512" if WIDE > LANES else "llvm.x86.avx2.pmadd.ub.sw"
    bytes_ = integers(RUN, 8)
    return call(
        builder, name, integers(RUN // 2, 16), builder.bitcast(unsigned, bytes_), builder.bitcast(signed, bytes_)
    )


def _shifted_bytes(builder: ir.IRBuilder, register: ir.Value) -> list[ir.Value]:
    """The even ones of a register's signed bytes as int16, and the odd ones, each shifted up by _FP8_SHIFT."""
    shorts = integers(register.type.count // 2, 16)
    if "+avx2" not in _FEATURES:
        words = builder.bitcast(register, shorts)
        at_the_top = (builder.shl(words, shorts(8)), builder.and_(words, shorts(~0xFF)))
        return [builder.ashr(side, shorts(8 - _FP8_SHIFT)) for side in at_the_top]
    factors = ([1 << _FP8_SHIFT, 0], [0, 1 << _FP8_SHIFT])
    return [_products_of_byte_pairs(builder, register.type(pair * shorts.count), register) for pair in factors]


def fp8_run_as_fp16(builder: ir.IRBuilder, stored: ir.Value) -> list[ir.Value]:
    """RUN elements as two registers of FP16: in `order_of_run`, and in `unit_of_run`."""
    return [builder.and_(register, register.type(_FP8_MASK)) for register in _shifted_bytes(builder, stored)]


def is_staged(dtype: types.Type) -> bool:
    """Whether runs are quicker by way of memory, as FP16. Zen 3 converts that at twice the rate of a register's."""
    return dtype == _FP8 and WIDE == LANES


def widen_run(builder: ir.IRBuilder, stored: ir.Value, dtype: types.Type) -> list[ir.Value]:
    """RUN elements as four float registers, in the fewest instructions: in `order_of_run`, and in `unit_of_run`."""
    if dtype == _BF16:
        words = integers(WIDE)
        pairs = [builder.bitcast(half, words) for half in halves(builder, stored)]
        evens = [builder.shl(register, words(16)) for register in pairs]
        odds = [builder.and_(register, words(~0xFFFF)) for register in pairs]
        return [builder.bitcast(register, floats(WIDE)) for register in evens + odds]
    if dtype == _FP8:
        twos = fp8_run_as_fp16(builder, stored)
        dtype = _FP16
    else:
        twos = halves(builder, stored)
    return [widen(builder, half, dtype) for register in twos for half in halves(builder, register)]


def order_of_run(dtype: types.Type) -> list[int]:
    """The element that each lane of `widen_run` gets."""
    if dtype in (_BF16, _FP8):
        return [*range(0, RUN, 2), *range(1, RUN, 2)]
    return list(range(RUN))


def unit_of_run(dtype: types.Type) -> float:
    return _FP8_UNIT if dtype == _FP8 else 1.0


def narrow(builder: ir.IRBuilder, value: ir.Value, dtype: types.Type) -> ir.Value:
    """A register as it is to be stored in an array of `dtype`: rounded, if that stands for a narrow float."""
    lanes = value.type.count
    if dtype == types.int8:
        return builder.trunc(value, integers(lanes, 8))
    if dtype == _BF16:
        return builder.trunc(_round_off_bits(builder, value, 16), integers(lanes, 16))
    if dtype == _FP16:
        return builder.fptrunc(value, _fp16s(lanes))
    if dtype == _FP8:
        return _to_fp8(builder, value)
    return value


def _to_fp8(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Round to e4m3. It saturates, and takes NaN as zero."""
    lanes = value.type.count
    words = integers(lanes)
    wide = floats(lanes)
    value = nan_to_zero(builder, value)
    magnitude = call(builder, f"llvm.fabs.v{lanes}f32", wide, value)
    is_in_range = builder.fcmp_ordered("<", magnitude, wide(_FP8_MAX))
    magnitude = builder.select(is_in_range, magnitude, wide(_FP8_MAX))

    # A normal number keeps 3 of its 23 bits of mantissa, and its exponent's bias goes from 127 to 7.
    normal_code = builder.sub(_round_off_bits(builder, magnitude, 23 - 3), words((127 - 7) << 3))
    subnormal_code = nearest_integer(builder, builder.fmul(magnitude, wide(1 / _FP8_SUBNORMAL_STEP)))
    is_subnormal = builder.fcmp_ordered("<", magnitude, wide(_FP8_MIN_NORMAL))
    code = builder.select(is_subnormal, subnormal_code, normal_code)

    top_byte = builder.lshr(builder.bitcast(value, words), words(24))
    sign = builder.and_(top_byte, words(0x80))
    return builder.trunc(builder.or_(code, sign), integers(lanes, 8))


def _round_off_bits(builder: ir.IRBuilder, value: ir.Value, num_bits: int) -> ir.Value:
    """The bits of a float32 without the last `num_bits`, rounded to nearest, ties to even."""
    words = integers(value.type.count)
    bits = builder.bitcast(value, words)
    last_kept_bit = builder.and_(builder.lshr(bits, words(num_bits)), words(1))
    just_under_half = words((1 << (num_bits - 1)) - 1)
    rounded = builder.add(builder.add(bits, last_kept_bit), just_under_half)
    return builder.lshr(rounded, words(num_bits))


def nearest_integer(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Round floats, which are smaller than 2**22, to integers.

    Adding 1.5 * 2**23 leaves the integer in the low bits. LLVM's own conversion, `fptosi`, is undefined on NaN.
    """
    words = integers(value.type.count)
    shifted = builder.fadd(value, value.type(1.5 * 2**23))
    return builder.sub(builder.bitcast(shifted, words), words(0x4B400000))  # These are the bits of 1.5 * 2**23.


def add_int16_pairs(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """total + a.low * b.low + a.high * b.high, where each lane of `a` and of `b` is two int16."""
    words = a.type
    if _HAS_VNNI:
        return call(builder, "llvm.x86.avx512.vpdpwssd.512", words, total, a, b)
    if "+avx2" in _FEATURES:
        name = "llvm.x86.avx512.pmaddw.d.512" if WIDE > LANES else "llvm.x86.avx2.pmadd.wd"
        shorts = integers(2 * words.count, 16)
        products = call(builder, name, words, builder.bitcast(a, shorts), builder.bitcast(b, shorts))
        return builder.add(total, products)

    def high(register: ir.Value) -> ir.Value:
        return builder.ashr(register, words(16))

    def low(register: ir.Value) -> ir.Value:
        return high(builder.shl(register, words(16)))

    total = builder.add(total, builder.mul(low(a), low(b)))
    return builder.add(total, builder.mul(high(a), high(b)))


def add_byte_quads(builder: ir.IRBuilder, total: ir.Value, signed: ir.Value, unsigned: ir.Value) -> ir.Value:
    """Adds the four products of each lane's bytes to a total, which only `sum_of_byte_quads` can read.

    Without VNNI it is two int16, each of which takes half of the products and must not overflow.
    """
    words = total.type
    if _HAS_VNNI:
        return call(builder, "llvm.x86.avx512.vpdpbusd.512", words, total, unsigned, signed)
    if "+avx2" in _FEATURES:
        products = _products_of_byte_pairs(builder, unsigned, signed)
        return builder.bitcast(builder.add(builder.bitcast(total, products.type), products), words)
    for shift in (0, 8, 16, 24):
        a = builder.ashr(builder.shl(signed, words(shift)), words(24))
        b = builder.lshr(builder.shl(unsigned, words(shift)), words(24))
        total = builder.add(total, builder.mul(a, b))
    return total


def sum_of_byte_quads(builder: ir.IRBuilder, total: ir.Value) -> ir.Value:
    """A total of `add_byte_quads`, as int32."""
    if _HAS_VNNI or "+avx2" not in _FEATURES:
        return total
    return add_int16_pairs(builder, total.type(0), total, total.type(0x00010001))


def signed_nibble(builder: ir.IRBuilder, register: ir.Value, nibble: int) -> ir.Value:
    """Each int16 of the register becomes one of its four nibbles, in two's complement."""
    shorts = integers(2 * register.type.count, 16)
    at_the_top = builder.shl(builder.bitcast(register, shorts), shorts(12 - 4 * nibble))
    return builder.bitcast(builder.ashr(at_the_top, shorts(12)), register.type)


def zip_int16(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> list[ir.Value]:
    """Two registers whose lanes each pair an int16 of `a` with that of `b`. As x86's `punpcklwd` and `punpckhwd` do,
    the first takes the first four of every eight int16, and the second the others.
    """
    count = 2 * a.type.count
    a_shorts, b_shorts = (builder.bitcast(register, integers(count, 16)) for register in (a, b))
    zipped = []
    for half in (0, 4):
        lanes = [run + half + i + side for run in range(0, count, 8) for i in range(4) for side in (0, count)]
        zipped.append(builder.bitcast(shuffle(builder, a_shorts, b_shorts, lanes), a.type))
    return zipped


class _Bfloat(ir.Type):
    """LLVM's type for BF16, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloat)

    def __hash__(self) -> int:
        return hash(_Bfloat)


_WIDE_BF16S = ir.VectorType(_Bfloat(), 2 * WIDE)


def add_bf16_pairs(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """As `add_int16_pairs`, for pairs of BF16 and a float32 total. It needs `HAS_BF16_DOT`."""
    a = builder.bitcast(a, _WIDE_BF16S)
    b = builder.bitcast(b, _WIDE_BF16S)
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, a, b)


def to_bf16_pairs(builder: ir.IRBuilder, low: ir.Value, high: ir.Value) -> ir.Value:
    """Round two wide float registers to BF16, and interleave them. It needs `HAS_BF16_DOT`."""
    lows_then_highs = call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _WIDE_BF16S, high, low)
    shorts = builder.bitcast(lows_then_highs, integers(2 * WIDE, 16))
    interleaved = [lane + half for lane in range(WIDE) for half in (0, WIDE)]
    return shuffle(builder, shorts, shorts, interleaved)
