"""Routed experts: sort the routes by expert, so that each expert's weights are read once."""

from collections.abc import Callable

import numba
import numpy as np
import torch

from quant_methods.kernels.int4 import CODES_PER_WORD
from quant_methods.kernels.linear import cpu, cpu_bf16, cpu_fp8, cpu_int4
from quant_methods.kernels.linear.cpu_fp8 import Fp8
from quant_methods.kernels.linear.cpu_int4 import Panels
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.launches import launch, scratch
from quant_methods.kernels.simd.vectors import LANES, ONE, Array

_CHUNK_TOKENS = 512  # Bounds the intermediates, which hold a row for each route.

Weights = Panels | Fp8 | torch.Tensor
# Adds to a product's rows, given its name, the rows' tokens, each expert's first row, and the rows' inputs.
Adapter = Callable[[str, Array, Array, torch.Tensor, torch.Tensor], None]


@v.serial
def _sort_routes(ids: Array, top_k: int, tokens: Array, starts: Array, places: Array) -> None:
    """The token of each sorted row, each expert's first row, and each route's row (-1 if it has no expert here)."""
    experts = len(starts) - 1
    starts.fill(0)
    for expert in ids:
        if 0 <= expert < experts:
            starts[expert + 1] += 1
    for expert in range(experts):
        starts[expert + 1] += starts[expert]
    filled = starts.copy()
    for route, expert in enumerate(ids):
        places[route] = -1
        if 0 <= expert < experts:
            places[route], tokens[filled[expert]] = filled[expert], route // top_k
            filled[expert] += 1


@v.threaded
def _gate(gate_up: Array, starts: Array, width: int, out: Array) -> None:
    for row in numba.prange(starts[-1]):
        for i in range(0, width, LANES):
            gate, up = v.load(gate_up, 2 * row * width + i, ONE), v.load(gate_up, (2 * row + 1) * width + i, ONE)
            v.store(out, row * width + i, ONE, gate * up / (1.0 + v.exp(0.0 - gate)))


@v.threaded
def _combine(rows: Array, places: Array, weights: Array, top_k: int, width: int, out: Array) -> None:
    for token in numba.prange(len(places) // top_k):
        for i in range(0, width, LANES):
            total = v.zeros(ONE, ONE)
            for route in range(token * top_k, (token + 1) * top_k):
                if places[route] >= 0:
                    total += v.load(rows, places[route] * width + i, ONE) * weights[route]
            v.store(out, token * width + i, ONE, total)


def _project(x: torch.Tensor, rows: Array, starts: Array, weight: Weights, out: torch.Tensor) -> None:
    kernels = cpu_fp8 if isinstance(weight, Fp8) else cpu_int4 if isinstance(weight, Panels) else cpu
    kernels.grouped_linear(x, rows, starts, weight, out)


def _sizes(w2: Weights) -> tuple[int, int]:
    """The experts, and the intermediate size."""
    if isinstance(w2, Panels):
        return len(w2.packed), w2.packed.shape[2] * CODES_PER_WORD
    matrices = w2.codes if isinstance(w2, Fp8) else w2
    return len(matrices), matrices.shape[2]


def experts(
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    w13: Weights,
    w2: Weights,
    expert_map: torch.Tensor | None = None,
    adapter: Adapter | None = None,
) -> torch.Tensor:
    if len(x) > _CHUNK_TOKENS and adapter is None:
        chunks = zip(*(part.split(_CHUNK_TOKENS) for part in (x, topk_weights, topk_ids)), strict=True)
        return torch.cat([experts(tokens, weights, ids, w13, w2, expert_map) for tokens, weights, ids in chunks])
    if expert_map is not None:
        topk_ids = torch.where(topk_ids < 0, -1, expert_map[topk_ids])
    (count, width), routes, (top_k, hidden) = _sizes(w2), topk_ids.numel(), (topk_ids.shape[1], x.shape[1])
    tokens, starts, places = (np.empty(size, np.int64) for size in (routes, count + 1, routes))
    launch(_sort_routes, topk_ids.int().contiguous(), top_k, tokens, starts, places)
    narrow = isinstance(w2, torch.Tensor) and cpu_bf16.serves(x.dtype, w2)
    gated = scratch("gated", routes, width, dtype=x.dtype if narrow else torch.float32)
    gate_up, down = scratch("gate_up", routes, 2 * width), scratch("down", routes, hidden)
    _project(x, tokens, starts, w13, gate_up)
    if adapter:
        adapter("w13", tokens[: starts[-1]], starts, x[tokens[: starts[-1]]].float(), gate_up)
    launch(_gate, gate_up, starts, width, gated)
    _project(gated, np.arange(routes), starts, w2, down)
    if adapter:
        adapter("w2", tokens[: starts[-1]], starts, gated.float(), down)
    launch(_combine, down, places, topk_weights.float().contiguous(), top_k, hidden, out := x.new_empty(x.shape))
    return out
