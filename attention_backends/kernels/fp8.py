"""e4m3 in Triton, on bytes, because Triton has no such type before sm_89; and the cache write."""

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq


@triton.jit
def encode(x: tl.tensor) -> tl.tensor:
    """The nearest code to a float32, ties to even. It saturates, and NaN becomes zero."""
    x = tl.where(x == x, x, 0.0)
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # The last bit of 2^14 is worth 2^-9.
    return (tl.where(size < 2.0**-6, subnormal, normal) | x.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)


@triton.jit
def decode(codes: tl.tensor) -> tl.tensor:
    """int8 codes as FP16, which holds them exactly and takes one instruction for two on Hopper. BF16 takes four."""
    if cuda_capability_geq(8, 9):
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        return (codes.to(tl.int16) << 7 & ~0x4000).to(tl.float16, bitcast=True) * 256.0


@triton.jit
def fp16_unit(largest: tl.tensor) -> tl.tensor:
    """The power of two that takes `largest` to the top of FP16's range, where BF16 loses no bit above 2^-31 of it."""
    return (tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - 14, 1) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _store(row: tl.tensor, source: tl.tensor, scale: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> None:
    at = tl.arange(0, TILE)
    values = tl.load(source + at, mask=at < SIZE, other=0).to(tl.float32)
    tl.store(row + at, encode(tl.div_rn(values, tl.load(scale))), mask=at < SIZE)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def write_kernel(
    cache: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    slots: tl.tensor,
    first_scale: tl.tensor,
    second_scale: tl.tensor,
    cache_strides: tl.tuple,
    first_strides: tl.tuple,
    second_strides: tl.tuple,
    BLOCK_SIZE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if slot < 0:
        return
    row = cache + slot // BLOCK_SIZE * cache_strides[0] + head * cache_strides[1] + slot % BLOCK_SIZE * cache_strides[2]
    _store(row, first + token * first_strides[0] + head * first_strides[1], first_scale, FIRST, TILE)
    _store(row + FIRST, second + token * second_strides[0] + head * second_strides[1], second_scale, SECOND, TILE)


def write(
    cache: torch.Tensor,
    first: torch.Tensor,
    second: torch.Tensor,
    slots: torch.Tensor,
    first_scale: torch.Tensor,
    second_scale: torch.Tensor,
) -> None:
    """As GQA's reference, with the scales on the device. The two parts of a row may differ in size, as MLA's do."""
    sizes = first.shape[2], second.shape[2]
    write_kernel[min(len(slots), len(first)), cache.shape[1]](
        cache.view(torch.uint8),
        first,
        second,
        slots,
        first_scale,
        second_scale,
        cache.stride()[:3],
        first.stride()[:2],
        second.stride()[:2],
        cache.shape[2],
        *sizes,
        triton.next_power_of_2(max(sizes)),
        num_warps=1,
    )
