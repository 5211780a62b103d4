"""Routed experts: sort the routes by expert, so that each expert's weights are read once."""

from collections.abc import Callable

import numba
import numpy as np
import torch

from quant_methods.kernels import vectors as v
from quant_methods.kernels.linear import cpu, cpu_fp8, cpu_int4
from quant_methods.kernels.linear.cpu_fp8 import Fp8
from quant_methods.kernels.linear.cpu_int4 import Panels
from quant_methods.kernels.vectors import LANES, ONE, Array

_CHUNK_TOKENS = 512  # Bounds the intermediates, which hold a row for each route.

Weights = Panels | Fp8 | torch.Tensor
# Adds to a product's rows, given its name, the rows' tokens, each expert's first row, and the rows' inputs.
Adapter = Callable[[str, Array, Array, torch.Tensor, torch.Tensor], None]


@v.serial
def _sort_routes(ids: Array, top_k: int, experts: int) -> tuple[Array, Array, Array]:
    """The token of each sorted row, each expert's first row, and each route's row (-1 if it has no expert here)."""
    starts = np.zeros(experts + 1, np.int64)
    for expert in ids:
        if 0 <= expert < experts:
            starts[expert + 1] += 1
    for expert in range(experts):
        starts[expert + 1] += starts[expert]
    tokens, places, filled = np.empty(starts[-1], np.int64), np.full(len(ids), -1), starts.copy()
    for route, expert in enumerate(ids):
        if 0 <= expert < experts:
            places[route], tokens[filled[expert]] = filled[expert], route // top_k
            filled[expert] += 1
    return tokens, starts, places


@v.threaded
def _gate(gate_up: Array, width: int, out: Array) -> None:
    for row in numba.prange(len(out) // width):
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


def _project(x: Array, rows: Array, starts: Array, weight: Weights) -> Array:
    if isinstance(weight, Fp8):
        return cpu_fp8.grouped_linear(x, rows, starts, weight)
    if isinstance(weight, Panels):
        return cpu_int4.grouped_linear(x, rows, starts, weight)
    return cpu.grouped_linear(x, rows, starts, weight)


def _rows(flat: Array, count: int) -> torch.Tensor:
    return torch.from_numpy(flat).view(count, -1)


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
    top_k, count = topk_ids.shape[1], len(w2[0] if isinstance(w2, tuple) else w2)
    tokens, starts, places = _sort_routes(v.flat(topk_ids.int().contiguous()), top_k, count)
    if not len(tokens):
        return torch.zeros_like(x)
    gate_up = _project(v.flat(x.float().contiguous()), tokens, starts, w13)
    if adapter:
        adapter("w13", tokens, starts, x[tokens].float(), _rows(gate_up, len(tokens)))
    gated = np.empty(len(gate_up) // 2, np.float32)
    _gate(gate_up, len(gated) // len(tokens), gated)
    down = _project(gated, np.arange(len(tokens)), starts, w2)
    if adapter:
        adapter("w2", tokens, starts, _rows(gated, len(tokens)), _rows(down, len(tokens)))
    out = x.new_empty(x.shape)
    _combine(down, places, v.flat(topk_weights.float().contiguous()), top_k, x.shape[1], v.flat(out))
    return out
