"""The INT4 product in Triton, and the layout that it reads.

The weights are the tensor cores' left operand, which may stay in registers, so a few tokens waste no rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from quant_methods.kernels.int4 import Int4

PANEL, RUN = 16, 32  # The rows of a panel, and the columns in four words.


class Panels(NamedTuple):
    """Word j of a run holds column 8i + 2j + h in nibble i + 4h: what one thread gives a tensor core, in pairs."""

    packed: torch.Tensor  # int32 [experts, rows / PANEL, columns / RUN * PANEL * 4], as [run, row, word]
    scales: torch.Tensor  # [experts, rows / PANEL, groups * PANEL], as [group, row % 8, row / 8]


def to_panels(weights: Int4, gated: bool = False) -> Panels:
    """A panel of gated weights has eight gate rows and then their up rows, which puts both results in one thread."""
    experts, rows, _ = weights.packed.shape
    order = torch.arange(rows, device=weights.packed.device)
    if gated:
        order = order.view(2, -1, PANEL // 2).transpose(0, 1).flatten()
    packed = weights.packed.new_empty(experts, rows // PANEL, weights.packed[0].numel() * PANEL // rows)
    for expert in range(experts):  # One at a time, so that the copies stay small.
        pairs = weights.packed[expert, order].view(torch.uint8).view(rows // PANEL, PANEL, -1, 2, 2, 4)
        codes = torch.stack([pairs & 15, pairs >> 4], -1).permute(0, 2, 1, 5, 6, 3, 4)  # [.., j, h, i / 2, i % 2]
        packed[expert] = (codes[..., 0] | codes[..., 1] << 4).reshape(rows // PANEL, -1).view(torch.int32)
    scales = weights.scales[:, order].unflatten(1, (-1, 2, PANEL // 2)).transpose(2, 4).flatten(2)
    return Panels(packed, scales.contiguous())


@triton.jit
def _halves(bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.join(bits.to(tl.int16), (bits >> 16).to(tl.int16)).to(dtype, bitcast=True)


@triton.jit
def product(
    packed: tl.tensor,
    scales: tl.tensor,
    panel: tl.tensor,
    panel_start: tl.tensor,
    x: tl.tensor,
    x_start: tl.tensor,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """float32 [16 * panels, inputs]: each row of each `panel`, times each input that `x` points to.

    The columns come in steps of DEPTH. Each panel and input reads every STRIDE-th step from its own start, and nothing
    if that is COLUMNS. The grid must have two dimensions.
    """
    dtype: tl.constexpr = scales.dtype.element_ty
    PANELS: tl.constexpr = panel.shape[0]
    RUNS: tl.constexpr = DEPTH // 32
    panel, panel_start = panel.to(tl.int64)[:, None], panel_start[:, None]
    word = panel_start * (2 * DEPTH) + tl.arange(0, 2 * DEPTH)[None, :]
    packed += panel * (2 * COLUMNS) + word
    # Scales come in pairs, once for each run: Triton pipelines only a load that gives every thread four bytes.
    pair = tl.arange(0, RUNS * 8)[None, :]
    scale = (panel_start * (DEPTH // GROUP) + pair // (GROUP // 4)) * 8 + pair % 8
    scales = scales.to(tl.pointer_type(tl.int32)) + panel * (COLUMNS // GROUP * 8) + scale
    column = x_start[None, :] * DEPTH + tl.arange(0, DEPTH)[:, None]
    x = x[None, :] + column
    # Two codes go into the mantissas of 128 in BF16, or of 1024 in FP16, where the last bit is worth 1. The mask and
    # the exponents take one instruction if one of them is in a register, so the compiler must not know its value.
    exponents = (0x43004300 if dtype == tl.bfloat16 else 0x64006400) * tl.num_programs(2)
    ZERO: tl.constexpr = 8.0 + (128 if dtype == tl.bfloat16 else 1024)

    total = tl.zeros([PANELS * 16, x.shape[1]], tl.float32)
    for done in range(0, COLUMNS, STRIDE * DEPTH):
        left = COLUMNS - done if COLUMNS % (STRIDE * DEPTH) else COLUMNS
        words = tl.load(packed + 2 * done, mask=word < 2 * left).reshape(PANELS, RUNS, 16, 4)
        pairs = tl.load(scales + done // GROUP * 8, mask=scale < left // GROUP * 8, other=0).reshape(PANELS, RUNS, 8)
        inputs = tl.load(x + done, mask=column < left, other=0)
        codes = tl.join(tl.join(words, words >> 4), tl.join(words >> 8, words >> 12)) & 0x000F000F | exponents
        steps = _halves(pairs, dtype).permute(0, 1, 3, 2).reshape(PANELS, RUNS, 16, 1, 1, 1, 1)
        weights = (_halves(codes, dtype) - ZERO) * steps  # [panel, run, row, j, i % 2, i / 2, h]
        total = tl.dot(weights.permute(0, 2, 1, 5, 4, 3, 6).reshape(PANELS * 16, DEPTH), inputs, total)
    return total
