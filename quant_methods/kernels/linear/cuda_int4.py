"""The INT4 product in Triton, and the layout that it reads.

The weights are the tensor cores' left operand, which may stay in registers, so a few tokens waste no rows. Rows and
columns are those of a matrix of weights. A panel is 16 rows, and a run is 32 columns, which make four words of a row.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from quant_methods.kernels.int4 import CODES_PER_WORD, Int4

# A kernel may read only a global that is a `constexpr`. Python reads its `value`.
PANEL_ROWS = tl.constexpr(16)
GATES_PER_PANEL = tl.constexpr(8)
_RUN_COLUMNS = tl.constexpr(32)
_WORDS_PER_COLUMN = tl.constexpr(2)  # A panel's 16 rows take so many words for each column.
_SCALE_PAIRS = tl.constexpr(8)  # A panel's 16 scales for one group make so many words.


class CudaPanels(NamedTuple):
    """`Int4`, in the order in which the tensor cores take it.

    Word j of a run holds column 8i + 2j + h in nibble i + 4h. So a shift by 4i and a mask leave two neighbours in the
    two halves of the word, and a word is just what one thread gives a tensor core.
    """

    packed: torch.Tensor  # int32 [experts, panels, runs * 16 * 4], where the last is [run, row, word]
    scales: torch.Tensor  # [experts, panels, groups * 16], where the last is [group, row % 8, row // 8]


def to_panels(weights: Int4, row_order: torch.Tensor | None = None) -> CudaPanels:
    """The panels take the rows in `row_order`, or else as they are."""
    num_experts, num_rows, words_per_row = weights.packed.shape
    num_panels = num_rows // PANEL_ROWS.value
    if row_order is None:
        row_order = torch.arange(num_rows, device=weights.packed.device)

    packed = weights.packed.new_empty(num_experts, num_panels, words_per_row * PANEL_ROWS.value)
    for expert in range(num_experts):  # One at a time, so that the copies stay small.
        packed[expert] = _repack(weights.packed[expert, row_order])

    scales = weights.scales[:, row_order].unflatten(1, (-1, 2, 8))  # [expert, panel, row // 8, row % 8, group]
    return CudaPanels(packed, scales.transpose(2, 4).flatten(2).contiguous())


def _repack(words: torch.Tensor) -> torch.Tensor:
    """One matrix, from the words of `Int4` to those of `CudaPanels`."""
    num_rows, words_per_row = words.shape
    num_panels = num_rows // PANEL_ROWS.value
    num_runs = words_per_row * CODES_PER_WORD // _RUN_COLUMNS.value
    # Byte 4i + j of a run holds its columns 8i + 2j and 8i + 2j + 1.
    pairs = words.view(torch.uint8).view(num_panels, PANEL_ROWS.value, num_runs, 2, 2, 4)
    codes = torch.stack([pairs & 0xF, pairs >> 4], -1)  # [panel, row, run, i // 2, i % 2, j, h]
    codes = codes.permute(0, 2, 1, 5, 6, 3, 4)  # [panel, run, row, j, h, i // 2, i % 2]
    new_bytes = codes[..., 0] | (codes[..., 1] << 4)
    return new_bytes.reshape(num_panels, -1).view(torch.int32)


@triton.jit
def _halves(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Each word as two values of a 16-bit dtype, the low one first, along a new last axis."""
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(dtype, bitcast=True)


@triton.jit
def product(
    packed_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    panel_ids: tl.tensor,
    panel_first_chunks: tl.tensor,
    input_ptrs: tl.tensor,
    input_first_chunks: tl.tensor,
    COLUMNS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    CHUNK_STRIDE: tl.constexpr,
) -> tl.tensor:
    """total[16 * p + r, n] = the sum over columns c of weight[panel_ids[p], r, c] * input_ptrs[n][c], in float32.

    packed_ptr, scales_ptr           the parts of `CudaPanels`, whose panels are numbered through all the experts
    panel_ids, panel_first_chunks     [panels]
    input_ptrs, input_first_chunks    [inputs], where an input is COLUMNS values

    The columns come in chunks of DEPTH. Each panel and each input reads every CHUNK_STRIDE-th chunk from its own first
    one. A first chunk of COLUMNS is past the end, so it reads nothing. The grid must have no third dimension.
    """
    dtype: tl.constexpr = scales_ptr.dtype.element_ty
    PANELS: tl.constexpr = panel_ids.shape[0]
    RUNS: tl.constexpr = DEPTH // _RUN_COLUMNS
    CHUNK_WORDS: tl.constexpr = DEPTH * _WORDS_PER_COLUMN
    panel_ids = panel_ids.to(tl.int64)[:, None]
    panel_first_chunks = panel_first_chunks[:, None]

    word_offsets = panel_first_chunks * CHUNK_WORDS + tl.arange(0, CHUNK_WORDS)[None, :]
    word_ptrs = packed_ptr + (panel_ids * (COLUMNS * _WORDS_PER_COLUMN) + word_offsets)

    # Triton pipelines only a load that gives every thread four bytes. So scales are read in pairs, and a group's are
    # read again for each of its runs.
    pair = tl.arange(0, RUNS * _SCALE_PAIRS)[None, :]
    groups = panel_first_chunks * (DEPTH // GROUP_SIZE) + pair // (GROUP_SIZE // _RUN_COLUMNS * _SCALE_PAIRS)
    pair_offsets = groups * _SCALE_PAIRS + pair % _SCALE_PAIRS
    pair_ptrs = scales_ptr.to(tl.pointer_type(tl.int32)) + panel_ids * (COLUMNS // GROUP_SIZE * _SCALE_PAIRS)
    pair_ptrs += pair_offsets

    columns = input_first_chunks[None, :] * DEPTH + tl.arange(0, DEPTH)[:, None]
    value_ptrs = input_ptrs[None, :] + columns

    # A code becomes a float by going into the mantissa of 128 in BF16, or of 1024 in FP16, whose last bit is worth 1.
    TWO_EXPONENTS: tl.constexpr = 0x43004300 if dtype == tl.bfloat16 else 0x64006400
    ZERO: tl.constexpr = 8.0 + (128 if dtype == tl.bfloat16 else 1024)  # What a weight of zero then reads as.
    # The mask and the exponents take one instruction if one of them is in a register. So the compiler must not know
    # this value, and it does not know that `num_programs(2)` is 1.
    exponents = tl.num_programs(2) * TWO_EXPONENTS

    total = tl.zeros([PANELS * PANEL_ROWS, value_ptrs.shape[1]], tl.float32)
    for done in range(0, COLUMNS, CHUNK_STRIDE * DEPTH):
        # If every pass is whole, the masks are the same in each, and are computed once.
        remaining = COLUMNS - done if COLUMNS % (CHUNK_STRIDE * DEPTH) else COLUMNS
        words = tl.load(word_ptrs + done * _WORDS_PER_COLUMN, mask=word_offsets < remaining * _WORDS_PER_COLUMN)
        words = words.reshape(PANELS, RUNS, PANEL_ROWS, 4)
        pairs = tl.load(
            pair_ptrs + done // GROUP_SIZE * _SCALE_PAIRS,
            mask=pair_offsets < remaining // GROUP_SIZE * _SCALE_PAIRS,
            other=0,
        )
        pairs = pairs.reshape(PANELS, RUNS, _SCALE_PAIRS)
        inputs = tl.load(value_ptrs + done, mask=columns < remaining, other=0)

        shifted = tl.join(tl.join(words, words >> 4), tl.join(words >> 8, words >> 12))
        codes = (shifted & 0x000F000F) | exponents
        scales = _halves(pairs, dtype).permute(0, 1, 3, 2).reshape(PANELS, RUNS, PANEL_ROWS, 1, 1, 1, 1)
        weights = (_halves(codes, dtype) - ZERO) * scales  # [panel, run, row, j, i % 2, i // 2, h]
        weights = weights.permute(0, 2, 1, 5, 4, 3, 6).reshape(PANELS * PANEL_ROWS, DEPTH)
        total = tl.dot(weights, inputs, total)
    return total
