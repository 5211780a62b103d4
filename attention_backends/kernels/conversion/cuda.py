"""Rounds blocks to either FP8 format in one pass, in Triton. The rarer conversions run as the reference."""

import torch
import triton
import triton.language as tl

from attention_backends.kernels.conversion import reference
from attention_backends.kernels.conversion.reference import FP8, LEAST_SCALE, TILE, Row
from attention_backends.kernels.fp8 import encode

_TILE, _LEAST_SCALE, _ROWS = map(tl.constexpr, (TILE, LEAST_SCALE, 16))


@triton.jit
def _rows_of(cache: tl.tensor, blocks: tl.tensor, stride: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """This program's rows. Within a block, those of all heads follow each other."""
    rows = tl.program_id(1) * _ROWS + tl.arange(0, _ROWS)
    return cache + tl.load(blocks + tl.program_id(0)) * stride + rows[:, None] * SIZE


@triton.jit(do_not_specialize_on_alignment=["read", "written"])
def round_kernel(
    source: tl.tensor,
    target: tl.tensor,
    read: tl.tensor,
    written: tl.tensor,
    strides: tl.tuple,
    first_scale: tl.tensor,
    second_scale: tl.tensor,
    FIRST: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    source, target = _rows_of(source, read, strides[0], SIZE), _rows_of(target, written, strides[1], SIZE)
    for start in tl.static_range(0, SIZE, _TILE):
        at = start + tl.arange(0, _TILE)[None, :]
        values = tl.load(source + at, mask=at < SIZE, other=0).to(tl.float32)
        scales = tl.where(at < FIRST, first_scale, second_scale).to(tl.float32)
        tl.store(target + at, encode(tl.div_rn(values, tl.broadcast_to(scales, values.shape))), mask=at < SIZE)


@triton.jit(do_not_specialize_on_alignment=["read", "written"])
def round_tiles_kernel(
    source: tl.tensor,
    target: tl.tensor,
    read: tl.tensor,
    written: tl.tensor,
    strides: tl.tuple,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
) -> None:
    SCALES: tl.constexpr = LATENT // _TILE * 4
    source = _rows_of(source, read, strides[0], LATENT + ROTARY)
    target = _rows_of(target, written, strides[1], LATENT + SCALES + 2 * ROTARY)
    for tile in tl.static_range(LATENT // _TILE):
        at = tile * _TILE + tl.arange(0, _TILE)[None, :]
        values = tl.load(source + at).to(tl.float32)
        largest = tl.max(tl.where(values == values, tl.abs(values), 0.0), 1, keep_dims=True)
        least = tl.maximum(tl.div_rn(largest, 448.0), _LEAST_SCALE)
        power = least.to(tl.int32, bitcast=True) + 0x7FFFFF & 0x7F800000  # The next power of two.
        tl.store(target + at, encode(values * (0x7F000000 - power).to(tl.float32, bitcast=True)))
        tl.store((target + LATENT + 4 * tile).to(tl.pointer_type(tl.int32)), power)
    at = tl.arange(0, ROTARY)[None, :]
    rotary = tl.load(source + LATENT + at).to(tl.int16, bitcast=True)
    tl.store((target + LATENT + SCALES).to(tl.pointer_type(tl.int16)) + at, rotary)


def convert(source: torch.Tensor, target: torch.Tensor, blocks: torch.Tensor, row: Row) -> None:
    _, heads, slots, size = source.shape
    grid = blocks.shape[1], heads * slots // _ROWS.value
    shared = source, target.view(torch.uint8), *blocks, (source.stride(0), target.stride(0))
    if source.element_size() == 2 and target.dtype == FP8:
        round_kernel[grid](*shared, row.first_scale, row.second_scale, row.first, size)
    elif source.dtype == torch.bfloat16 and target.dtype == torch.uint8:
        round_tiles_kernel[grid](*shared, row.first, size - row.first)
    else:
        reference.convert(source, target, blocks, row)
