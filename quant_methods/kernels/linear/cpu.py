"""Products with unquantized weights, read in place and summed in float32."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch

from quant_methods.kernels.linear import cpu_amx, cpu_bf16
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.launches import launch
from quant_methods.kernels.simd.vectors import LANES, WIDE, Array, Offsets

TASK_COLUMNS = 48  # Their weights stay in L2 while every row passes over them.
_PREFETCH_ELEMENTS = 3072
_LINES = tuple(range(0, 3 * WIDE, 32))


@v.inlined
def _tile(x: Array, rows: Offsets, weight: Array, first: int, count: int, depth: int, out: Array, to: Offsets) -> None:
    """`count` columns, whose weights start at `first`, for a few rows."""
    for column in range(0, count, 3):
        # Past the last column, the tile repeats it.
        columns = (column, min(column + 1, count - 1), min(column + 2, count - 1))
        starts = (columns[0] * depth, columns[1] * depth, columns[2] * depth)
        total, rest = v.wide_zeros(rows, columns), v.zeros(rows, columns)
        for k in range(0, depth - depth % WIDE, WIDE):
            v.prefetch(weight, first + starts[0] + 3 * k + _PREFETCH_ELEMENTS, _LINES)
            w = v.wide_load(weight, first + k, starts)
            total += v.spread(v.wide_load(x, k, rows), w) * w
        if depth % WIDE:
            rest += v.spread(v.load(x, depth - LANES, rows), columns) * v.load(weight, first + depth - LANES, starts)
        sums = v.sums(v.halves_added(total) + rest)
        for i in range(len(rows)):
            for j in range(3):
                out[to[i] + columns[j]] = sums[3 * i + j]


@v.inlined
def multiply(
    x: Array, rows: Array, span: tuple[int, int], weight: Array, first: int, sizes: tuple[int, int, int], out: Array
) -> None:
    """A task's columns, whose weights start at `first`, for the rows in `span`."""
    (column, width, depth), last = sizes, span[1] - 1
    count = min(TASK_COLUMNS, width - column)
    for a in range(span[0], last + 1, 4):
        b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
        source = (rows[a] * depth, rows[b] * depth, rows[c] * depth, rows[d] * depth)
        to = (a * width + column, b * width + column, c * width + column, d * width + column)
        if a == last:
            _tile(x, source[:1], weight, first, count, depth, out, to[:1])
        elif b == last:
            _tile(x, source[:2], weight, first, count, depth, out, to[:2])
        else:
            _tile(x, source, weight, first, count, depth, out, to)


@v.threaded
def _products(
    x: Array, rows: Array, starts: Array, weight: Array, width: int, depth: int, out: Array, threads: int
) -> None:
    blocks = -(-width // TASK_COLUMNS)
    counter = v.new_counter()
    for _ in numba.prange(threads):
        for task in v.claimed(counter, (len(starts) - 1) * blocks):
            matrix, column = task // blocks, task % blocks * TASK_COLUMNS
            span = (starts[matrix], starts[matrix + 1])
            multiply(x, rows, span, weight, (matrix * width + column) * depth, (column, width, depth), out)


def grouped_linear(x: torch.Tensor, rows: Array, starts: Array, weight: torch.Tensor, out: torch.Tensor) -> None:
    """Row i of `out` is row `rows[i]` of x times matrix m, where `starts[m] <= i < starts[m + 1]`.

    `out` is float32; weight is [matrices, width, depth], and depth is a multiple of 8.
    """
    if cpu_amx.serves_bf16(x.dtype, len(rows), weight):
        return cpu_amx.bf16_linear(x, rows, starts, weight, out)
    if cpu_bf16.serves(x.dtype, weight):
        return cpu_bf16.grouped_linear(x, rows, starts, weight, out)
    launch(_products, x.float().contiguous(), rows, starts, weight, *weight.shape[-2:], out, torch.get_num_threads())


def as_one_group(
    grouped: Callable[..., None], x: torch.Tensor, weight: Any, out: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """A linear layer, from a format's `grouped_linear`."""
    count = x.numel() // x.shape[-1]
    grouped(x, np.arange(count), np.array([0, count]), weight, out)
    return (out if bias is None else out.add_(bias)).to(x.dtype)


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    width, depth = weight.shape
    if depth % LANES or not weight.is_contiguous():
        return torch.nn.functional.linear(x, weight, bias)
    dtype = x.dtype if bias is None and cpu_bf16.serves(x.dtype, weight) else torch.float32
    return as_one_group(grouped_linear, x, weight, x.new_empty(*x.shape[:-1], width, dtype=dtype), bias)
