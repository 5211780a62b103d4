"""Widens 4-bit codes to FP16 in Triton.

With its sign bit flipped, a code is 8 more. It goes into the mantissa of the power of two in which its last bit is
worth 1: that is 1024 for a byte's low bits, and 64 for its high ones.
"""

import triton
import triton.language as tl

# For four bytes at a time. From the plain form, the compiler makes five times the instructions, and they bound decode.
_PTX = """{{
    .reg .b32 codes;
    and.b32 codes, $2, {mask:#x};
    xor.b32 codes, codes, {sign:#x};
    prmt.b32 $0, codes, {power:#x}, 0x4140;
    prmt.b32 $1, codes, {power:#x}, 0x4342;
}}"""
_LOW_PTX = tl.constexpr(_PTX.format(mask=0x0F0F0F0F, sign=0x08080808, power=0x64))
_HIGH_PTX = tl.constexpr(_PTX.format(mask=0xF0F0F0F0, sign=0x80808080, power=0x54))


@triton.jit
def widen(nibbles: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """The codes that begin SHIFT bits, 0 or 4, into each int8."""
    PTX: tl.constexpr = _HIGH_PTX if SHIFT else _LOW_PTX
    shifted = tl.inline_asm_elementwise(PTX, "=r,=r,r", [nibbles], tl.float16, is_pure=True, pack=4)
    return shifted - (8.0 + (64 if SHIFT else 1024))
