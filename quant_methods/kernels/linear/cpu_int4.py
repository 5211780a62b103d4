"""Products with packed INT4 weights.

Activations become 16-bit integers with a step for each group. That is finer than BF16, and integer multiply-adds do
twice the work of float ones. A lane is an output column, so no sum crosses lanes.
"""

from typing import NamedTuple

import numba
import numpy as np
import torch

from quant_methods.kernels import vectors as v
from quant_methods.kernels.int4 import CODES_PER_WORD, Int4
from quant_methods.kernels.vectors import LANES, ONE, Array, Offsets

_PANEL = 2 * LANES
_REGISTERS = (0, LANES)
_TASK_PANELS = 8
_PREFETCH_WORDS = 512


class Panels(NamedTuple):
    """`Int4` with sixteen rows side by side. The words and scales themselves are unchanged."""

    packed: torch.Tensor  # [experts, rows / 16, columns / 8, 16]
    scales: torch.Tensor  # [experts, rows / 16, groups, 16]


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
    total = v.zeros(rows, _REGISTERS)
    at, word_at = 0, panel * groups * words * _PANEL
    for group in range(groups):
        dots = v.spread(v.splat(records, at + 4 * words, rows), _REGISTERS)
        for _ in range(words):
            v.prefetch(packed, word_at + _PREFETCH_WORDS, ONE)
            for pair in range(4):
                codes = (v.load(packed, word_at, _REGISTERS) >> 4 * pair) & 0x000F000F
                dots += v.dot_pairs(v.spread(v.splat(records, at + pair, rows), codes), codes)
            at, word_at = at + 4, word_at + _PANEL
        steps = v.spread(v.from_bits(v.splat(records, at + 1, rows)), _REGISTERS)
        total += v.to_float(dots) * steps * v.load(scales, (panel * groups + group) * _PANEL, _REGISTERS)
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
            for a in range(starts[matrix], last + 1, 4):
                b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
                source = (rows[a] * depth, rows[b] * depth, rows[c] * depth, rows[d] * depth)
                to = (a * width, b * width, c * width, d * width)
                for i in range(first, min(first + _TASK_PANELS, panels)):
                    panel, column = matrix * panels + i, i * _PANEL
                    if a == last:
                        _tile(records, source[:1], packed, scales, panel, groups, words, out, column, to[:1])
                    elif b == last:
                        _tile(records, source[:2], packed, scales, panel, groups, words, out, column, to[:2])
                    else:
                        _tile(records, source, packed, scales, panel, groups, words, out, column, to)


def grouped_linear(x: Array, rows: Array, starts: Array, weight: Panels) -> Array:
    """As `cpu.grouped_linear`."""
    _, panels, groups, _ = weight.scales.shape
    words = weight.packed.shape[2] // groups
    group_size = words * CODES_PER_WORD
    records = np.empty(len(x) // group_size * (group_size // 2 + 2), np.int32)
    _round_groups(x, group_size, records, records.view(np.float32))
    out = np.empty(len(rows) * panels * _PANEL, np.float32)
    packed, scales = v.flat(weight.packed), v.flat(weight.scales)
    _products(records, rows, starts, packed, scales, panels, groups, words, out, torch.get_num_threads())
    return out
