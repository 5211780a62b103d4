"""Products with packed INT4 weights.

Activations become 16-bit integers with a step for each group. That is finer than BF16, and integer multiply-adds do
twice the work of float ones. A lane is an output column, so no sum crosses lanes.
"""

from typing import NamedTuple

import numba
import numpy as np
import torch

from quant_methods.kernels.int4 import CODES_PER_WORD, Int4
from quant_methods.kernels.linear import cpu_amx
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.launches import launch, scratch
from quant_methods.kernels.simd.vectors import LANES, ONE, WIDE, Array, Offsets

_PANEL = 2 * WIDE
_REGISTERS = (0, WIDE)
_LINES = tuple(range(0, _PANEL, 16))
_TILE_ROWS = 6 if WIDE > LANES else 4
_TASK_PANELS = 128 // _PANEL
_PREFETCH_WORDS = 2048


class Panels(NamedTuple):
    """`Int4` with a panel of rows side by side. The words and scales themselves are unchanged."""

    packed: torch.Tensor  # [experts, panels, columns / 8, rows in a panel]
    scales: torch.Tensor  # [experts, panels, groups, rows in a panel]


def to_panels(weights: Int4) -> Panels:
    return Panels(*(part.unflatten(1, (-1, _PANEL)).transpose(2, 3).contiguous() for part in weights))


@v.threaded
def _round_groups(x: Array, group_size: int, records: Array, steps: Array) -> None:
    """A record for each group: its values in pairs, -8 times their sum, and their step (`steps` is `records`)."""
    pairs = group_size // 2
    for group in numba.prange(len(x) // group_size):
        first, at = group * group_size, group * (pairs + 2)
        top, spoiled = v.zeros(ONE, ONE), v.zeros(ONE, ONE)
        for k in range(first, first + group_size, LANES):
            values = v.load(x, k, ONE)
            top = v.maximum(top, v.maximum(values, 0.0 - values))
            spoiled += values * 0.0  # NaN, if a value is not finite.
        step = max(v.largest(top), np.float32(1e-30)) / np.float32(32767)
        total = v.to_integer(v.zeros(ONE, ONE))
        for k in range(0, group_size, LANES):
            whole = v.to_integer(v.load(x, first + k, ONE) * (np.float32(1) / step))
            v.store_pairs(records, at + k // 2, ONE, whole)
            total += whole
        records[at + pairs] = -8 * v.sums(total)[0]
        steps[at + pairs + 1] = step + v.sums(spoiled)[0]


@v.inlined
def _tile(
    records: Array,
    rows: Offsets,
    packed: Array,
    scales: Array,
    panel: int,
    groups: int,
    words: int,
    out: Array,
    column: int,
    to: Offsets,
) -> None:
    """One panel for a few rows. A group is `words` packed words deep."""
    total = v.wide_zeros(rows, _REGISTERS)
    at, word_at = 0, panel * groups * words * _PANEL
    for group in range(groups):
        dots = v.spread(v.wide_splat(records, at + 4 * words, rows), _REGISTERS)
        for _ in range(words):
            v.prefetch(packed, word_at + _PREFETCH_WORDS, _LINES)
            for pair in range(4):
                codes = (v.wide_load(packed, word_at, _REGISTERS) >> 4 * pair) & 0x000F000F
                dots = v.add_pairs(dots, v.wide_splat(records, at + pair, rows), codes)
            at, word_at = at + 4, word_at + _PANEL
        steps = v.spread(v.from_bits(v.wide_splat(records, at + 1, rows)), _REGISTERS)
        total += v.to_float(dots) * steps * v.wide_load(scales, (panel * groups + group) * _PANEL, _REGISTERS)
        at += 2
    v.store(out, column, to, total)


@v.threaded
def _products(
    records: Array,
    rows: Array,
    starts: Array,
    packed: Array,
    scales: Array,
    panels: int,
    groups: int,
    words: int,
    out: Array,
    threads: int,
) -> None:
    blocks, width, depth = -(-panels // _TASK_PANELS), panels * _PANEL, groups * (4 * words + 2)
    counter = v.new_counter()
    for _ in numba.prange(threads):
        for task in v.claimed(counter, (len(starts) - 1) * blocks):
            matrix, first = task // blocks, task % blocks * _TASK_PANELS
            last = starts[matrix + 1] - 1
            for a in range(starts[matrix], last + 1, _TILE_ROWS):
                b, c, d, e, f = min(a + 1, last), min(a + 2, last), min(a + 3, last), min(a + 4, last), min(a + 5, last)
                source = (
                    rows[a] * depth,
                    rows[b] * depth,
                    rows[c] * depth,
                    rows[d] * depth,
                    rows[e] * depth,
                    rows[f] * depth,
                )
                to = (a * width, b * width, c * width, d * width, e * width, f * width)
                for i in range(first, min(first + _TASK_PANELS, panels)):
                    panel, column = matrix * panels + i, i * _PANEL
                    if a == last:
                        _tile(records, source[:1], packed, scales, panel, groups, words, out, column, to[:1])
                    elif b == last:
                        _tile(records, source[:2], packed, scales, panel, groups, words, out, column, to[:2])
                    elif d == last or _TILE_ROWS == 4:
                        _tile(records, source[:4], packed, scales, panel, groups, words, out, column, to[:4])
                    else:
                        _tile(records, source, packed, scales, panel, groups, words, out, column, to)


def grouped_linear(x: torch.Tensor, rows: Array, starts: Array, weight: Panels, out: torch.Tensor) -> None:
    """As `cpu.grouped_linear`."""
    if cpu_amx.serves_int4(len(rows), weight.scales):
        return cpu_amx.int4_linear(x, rows, starts, *weight, out)
    _, panels, groups, _ = weight.scales.shape
    words = weight.packed.shape[2] // groups
    group_size = words * CODES_PER_WORD
    records = scratch("records", x.numel() // group_size * (group_size // 2 + 2), dtype=torch.int32)
    launch(_round_groups, x.contiguous(), group_size, records, records.view(torch.float32))
    launch(_products, records, rows, starts, *weight, panels, groups, words, out, torch.get_num_threads())
