"""The FP8 format of the cache, in Triton. The codes are bytes, because Triton has no e4m3 type before sm_89.

A code is a sign bit, 4 bits of exponent with a bias of 7, and 3 bits of mantissa. A float32 has 8 bits of exponent with
a bias of 127, and 23 of mantissa.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from attention_backends.kernels.e4m3 import FP8_MAX

_LARGEST = tl.constexpr(FP8_MAX)
_SMALLEST_NORMAL = tl.constexpr(2.0**-6)


@triton.jit
def encode(x: tl.tensor) -> tl.tensor:
    """The nearest code to a float32, ties to even. It saturates, and NaN becomes zero."""
    x = tl.where(x == x, x, 0.0)
    magnitude = tl.minimum(tl.abs(x), _LARGEST)
    bits = magnitude.to(tl.int32, bitcast=True)
    # Round away 20 bits of the mantissa. The lowest bit that stays breaks a tie.
    rounded = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20
    normal = rounded - ((127 - 7) << 3)
    # The last bit of a float32 near 2^14 is worth 2^-9, which is a subnormal code's step. So the addition rounds.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 15
    unsigned = tl.where(magnitude < _SMALLEST_NORMAL, subnormal, normal)
    sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (unsigned | sign).to(tl.uint8)


@triton.jit
def decode(codes: tl.tensor) -> tl.tensor:
    """int8 codes as FP16, which holds them exactly. Hopper widens two in one instruction. BF16 would take four."""
    if cuda_capability_geq(8, 9):
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # The shift leaves a copy of the sign in the exponent's top bit. FP16's bias is 8 more than the code's.
        bits = codes.to(tl.int16) << 7 & ~0x4000
        return bits.to(tl.float16, bitcast=True) * 256.0
