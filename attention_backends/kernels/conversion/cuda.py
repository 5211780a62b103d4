"""Rounds 16-bit blocks to either FP8 format in one pass, in Triton. The rarer conversions run as the reference.

Both kernels have the grid [blocks to convert, heads * slots / _ROWS_PER_PROGRAM]. Each block must be contiguous.
"""

import torch
import triton
import triton.language as tl

from attention_backends.kernels.conversion import reference
from attention_backends.kernels.conversion.rows import (
    DS_MLA,
    DS_MLA_MIN_SCALE,
    DS_MLA_SCALE_BYTES,
    DS_MLA_TILE,
    FP8,
    RowParts,
)
from attention_backends.kernels.e4m3 import FP8_MAX
from attention_backends.kernels.e4m3_triton import encode

_ROWS_PER_PROGRAM = tl.constexpr(16)  # A pool's block size is a multiple of this, so no row needs a mask.
_COLUMNS_PER_LOAD = tl.constexpr(128)
_FP8_MAX = tl.constexpr(FP8_MAX)
_DS_MLA_TILE = tl.constexpr(DS_MLA_TILE)
_DS_MLA_SCALE_BYTES = tl.constexpr(DS_MLA_SCALE_BYTES)
_DS_MLA_MIN_SCALE = tl.constexpr(DS_MLA_MIN_SCALE)


@triton.jit
def _row_pointers(
    cache_ptr: tl.tensor, block_stride: tl.tensor, block_ids_ptr: tl.tensor, ROW_SIZE: tl.constexpr
) -> tl.tensor:
    """The starts of this program's rows, as [_ROWS_PER_PROGRAM, 1]. A block's heads follow each other, row by row."""
    rows = tl.program_id(1) * _ROWS_PER_PROGRAM + tl.arange(0, _ROWS_PER_PROGRAM)
    block_id = tl.load(block_ids_ptr + tl.program_id(0))
    return cache_ptr + block_id * block_stride + rows[:, None] * ROW_SIZE


@triton.jit(do_not_specialize_on_alignment=["source_block_ids_ptr", "target_block_ids_ptr"])
def round_kernel(
    source_ptr: tl.tensor,
    source_block_stride: tl.tensor,
    target_ptr: tl.tensor,
    target_block_stride: tl.tensor,
    source_block_ids_ptr: tl.tensor,
    target_block_ids_ptr: tl.tensor,
    first_scale: tl.tensor,
    second_scale: tl.tensor,
    FIRST_SIZE: tl.constexpr,
    ROW_SIZE: tl.constexpr,
) -> None:
    """target[target_block_ids[i]] = fp8(source[source_block_ids[i]] / scale), with each part of a row by its own scale.

    source: 16-bit [blocks, heads, slots, ROW_SIZE].
    target: uint8 [blocks, heads, slots, ROW_SIZE], for the FP8 codes.
    source_block_ids, target_block_ids: int64 [n].
    """
    source_rows_ptr = _row_pointers(source_ptr, source_block_stride, source_block_ids_ptr, ROW_SIZE)
    target_rows_ptr = _row_pointers(target_ptr, target_block_stride, target_block_ids_ptr, ROW_SIZE)
    for start in tl.static_range(0, ROW_SIZE, _COLUMNS_PER_LOAD):
        columns = start + tl.arange(0, _COLUMNS_PER_LOAD)[None, :]
        is_in_row = columns < ROW_SIZE
        values = tl.load(source_rows_ptr + columns, mask=is_in_row, other=0).to(tl.float32)
        scales = tl.where(columns < FIRST_SIZE, first_scale, second_scale).to(tl.float32)
        codes_ptr = target_rows_ptr + columns
        scaled = tl.div_rn(values, tl.broadcast_to(scales, values.shape))
        tl.store(codes_ptr, encode(scaled), mask=is_in_row)


@triton.jit(do_not_specialize_on_alignment=["source_block_ids_ptr", "target_block_ids_ptr"])
def round_tiles_kernel(
    source_ptr: tl.tensor,
    source_block_stride: tl.tensor,
    target_ptr: tl.tensor,
    target_block_stride: tl.tensor,
    source_block_ids_ptr: tl.tensor,
    target_block_ids_ptr: tl.tensor,
    LATENT_SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
) -> None:
    """target[target_block_ids[i]] = source[source_block_ids[i]], as `fp8_ds_mla` rows. For each tile of a latent:

        scale = 2 ^ ceil(log2(max(max|tile| / 448, DS_MLA_MIN_SCALE)))
        codes = fp8(tile / scale)

    source: bfloat16 [blocks, heads, slots, LATENT_SIZE + ROTARY_SIZE].
    target: uint8 [blocks, heads, slots, bytes of a row]: the codes, the scales, and the rotary part unchanged.
    source_block_ids, target_block_ids: int64 [n].
    """
    NUM_TILES: tl.constexpr = LATENT_SIZE // _DS_MLA_TILE
    ROTARY_START: tl.constexpr = LATENT_SIZE + NUM_TILES * _DS_MLA_SCALE_BYTES
    TARGET_ROW_BYTES: tl.constexpr = ROTARY_START + 2 * ROTARY_SIZE
    source_rows_ptr = _row_pointers(source_ptr, source_block_stride, source_block_ids_ptr, LATENT_SIZE + ROTARY_SIZE)
    target_rows_ptr = _row_pointers(target_ptr, target_block_stride, target_block_ids_ptr, TARGET_ROW_BYTES)

    for tile in tl.static_range(NUM_TILES):
        columns = tile * _DS_MLA_TILE + tl.arange(0, _DS_MLA_TILE)[None, :]
        values = tl.load(source_rows_ptr + columns).to(tl.float32)
        magnitudes = tl.where(values == values, tl.abs(values), 0.0)  # NaN counts as zero.
        largest = tl.max(magnitudes, 1, keep_dims=True)
        least_scale = tl.maximum(tl.div_rn(largest, _FP8_MAX), _DS_MLA_MIN_SCALE)
        # Adding a mantissa of all ones carries into the exponent, unless the number is a power of two already.
        scale_bits = (least_scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
        # The biased exponents of a power of two and of its inverse add up to 254, which is 0x7F000000 in place.
        inverse_scale = (0x7F000000 - scale_bits).to(tl.float32, bitcast=True)
        tl.store(target_rows_ptr + columns, encode(values * inverse_scale))
        scale_ptr = target_rows_ptr + LATENT_SIZE + _DS_MLA_SCALE_BYTES * tile
        tl.store(scale_ptr.to(tl.pointer_type(tl.int32)), scale_bits)

    rotary_columns = tl.arange(0, ROTARY_SIZE)[None, :]
    rotary_bits = tl.load(source_rows_ptr + LATENT_SIZE + rotary_columns).to(tl.int16, bitcast=True)
    rotary_ptr = (target_rows_ptr + ROTARY_START).to(tl.pointer_type(tl.int16))
    tl.store(rotary_ptr + rotary_columns, rotary_bits)


def convert(
    source: torch.Tensor,
    target: torch.Tensor,
    source_block_ids: torch.Tensor,
    target_block_ids: torch.Tensor,
    parts: RowParts,
) -> None:
    """As the reference's `convert`."""
    _, num_heads, num_slots, row_size = source.shape
    grid = (len(source_block_ids), num_heads * num_slots // _ROWS_PER_PROGRAM.value)
    if source.element_size() == 2 and target.dtype == FP8:
        round_kernel[grid](
            source,
            source.stride(0),
            target.view(torch.uint8),  # Triton has no FP8 type before sm_89.
            target.stride(0),
            source_block_ids,
            target_block_ids,
            parts.first_scale,
            parts.second_scale,
            FIRST_SIZE=parts.first_size,
            ROW_SIZE=row_size,
        )
    elif source.dtype == torch.bfloat16 and target.dtype == DS_MLA:
        round_tiles_kernel[grid](
            source,
            source.stride(0),
            target,
            target.stride(0),
            source_block_ids,
            target_block_ids,
            LATENT_SIZE=parts.first_size,
            ROTARY_SIZE=row_size - parts.first_size,
        )
    else:
        reference.convert(source, target, source_block_ids, target_block_ids, parts)
