"""Seeded inputs for an attention layer, and what attention in float64 makes of them.

The inputs are of the size for which the layer's scales and transform were chosen, so a sound layer is off by no more
than the rounding of its cache. The reference knows of neither.
"""

import math
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.attention import ChunkedLocalAttention

from attention_backends.calibrated import CalibratedAttention, soft_cap_of

# In units of the layer's scale, the size of FP8 numbers that are far from both ends of its range.
_SMALLEST_RMS = 0.5
_LARGEST_RMS = 32.0
_LATENT_RMS = 2.0


class Inputs(NamedTuple):
    arguments: list[torch.Tensor]  # The first three of the layer's `forward`, for one sequence.
    expected: torch.Tensor  # [tokens, heads * value size]


class _Draws:
    """Normal numbers, which are the same on every device, and leave the engine's own generator alone."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._device = device

    def __call__(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device, torch.float64)


def gqa_inputs(layer: Any, length: int, dtype: torch.dtype, device: torch.device) -> Inputs:
    draw = _Draws(device)
    is_calibrated = isinstance(layer, CalibratedAttention)
    own_scales = [layer._q_scale_float, layer._k_scale_float, layer._v_scale_float]
    q_scale, k_scale, v_scale = layer.calibrated_scales if is_calibrated else own_scales
    # Queries and keys of this size, each in its own scale, give scores of about 1.
    rms = (q_scale * k_scale * layer.impl.scale * math.sqrt(layer.head_size)) ** -0.5
    rms = min(max(rms, _SMALLEST_RMS), _LARGEST_RMS)

    query = draw(length, layer.num_kv_heads, layer.num_heads // layer.num_kv_heads, layer.head_size)
    key = draw(length, layer.num_kv_heads, layer.head_size) * rms * k_scale
    value = (draw(length, layer.num_kv_heads, layer.head_size_v) * rms * v_scale).to(dtype)
    if is_calibrated:  # So far they are as the cache is to see them, so they go back through the transform.
        matrices = layer.key_matrices[1].double()
        inverses = torch.linalg.inv(matrices.cpu()).to(device)
        key = torch.einsum("thi,hij->thj", key, inverses) + layer.key_mean
        query = torch.einsum("thgj,hij->thgi", query, matrices)
    key = key.to(dtype)
    query = _with_unit_scores(query, key, layer.impl.scale).to(dtype)

    scores = _scores(query, key, layer.impl.scale)
    if soft_cap := soft_cap_of(layer):
        scores = soft_cap * torch.tanh(scores / soft_cap)
    chunk = layer.attention_chunk_size if isinstance(layer, ChunkedLocalAttention) else None
    sinks = layer.impl.sinks if layer.has_sink else None
    expected = _attend(scores, value, _visible(length, layer.sliding_window, chunk), sinks)
    return Inputs([query.flatten(1), key.flatten(1), value.flatten(1)], expected)


def mla_inputs(layer: Any, length: int, dtype: torch.dtype, device: torch.device, window: int | None) -> Inputs:
    """The latent and the rotary part each give half of the scores' variance."""
    draw = _Draws(device)
    size = _LATENT_RMS * layer._k_scale_float
    latent = (draw(length, layer.kv_lora_rank) * size).to(dtype)
    key_rope = (draw(length, 1, layer.qk_rope_head_dim) * size).to(dtype)
    keys_and_values, _ = layer.kv_b_proj(latent)
    keys_and_values = keys_and_values.unflatten(1, (layer.num_heads, -1))
    key_nope, value = keys_and_values.split([layer.qk_nope_head_dim, layer.v_head_dim], -1)

    key_parts = [key_nope, key_rope.expand(-1, layer.num_heads, -1)]
    query_parts = [
        _with_unit_scores(draw(length, layer.num_heads, 1, part.shape[-1]), part, layer.scale) for part in key_parts
    ]
    query = (torch.cat(query_parts, -1) * math.sqrt(0.5)).to(dtype)
    scores = _scores(query, torch.cat(key_parts, -1), layer.scale)
    return Inputs([query.squeeze(2), latent, key_rope], _attend(scores, value, _visible(length, window)))


def _scores(query: torch.Tensor, key: torch.Tensor, scale: float) -> torch.Tensor:
    """[queries, key heads, group, keys]"""
    return scale * torch.einsum("qhgd,khd->qhgk", query.double(), key.double())


def _with_unit_scores(query: torch.Tensor, key: torch.Tensor, scale: float) -> torch.Tensor:
    """Sharper attention would magnify the cache's rounding, and flatter would hide wrong keys."""
    spread = _scores(query, key, scale).std(-1, keepdim=True).mean(0)
    return query / torch.where(spread > 0, spread, 1)


def _visible(length: int, window: int | None, chunk: int | None = None) -> torch.Tensor:
    """Whether each query sees each key."""
    queries = torch.arange(length)[:, None]
    keys = torch.arange(length)
    visible = (keys <= queries) & (keys > queries - (window or length))
    return visible & (keys // chunk == queries // chunk) if chunk else visible


def _attend(
    scores: torch.Tensor, value: torch.Tensor, visible: torch.Tensor, sinks: torch.Tensor | None = None
) -> torch.Tensor:
    scores = scores.masked_fill(~visible.to(scores.device)[:, None, None], -math.inf)
    log_total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:  # A sink is one more score for each head, with no value.
        log_total = torch.logaddexp(log_total, sinks.double().view(*scores.shape[1:3], 1))
    return torch.einsum("qhgk,khd->qhgd", (scores - log_total).exp(), value.double()).flatten(1)
