"""Watches attention in a layerwise run, and calibrates each layer's cache as the run leaves it."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from quant_methods.offline.calibration.file import LayerCalibration
from quant_methods.offline.calibration.keys import KeySamples, scale_for
from quant_methods.offline.checkpoint.weights import require_finite
from quant_methods.options import NAME

_NEAR = 4  # One sequence in this many has no jump, and the others jump after this share of their tokens.


def spread_positions(sequences: int, length: int, observed: int, context: int) -> torch.Tensor:
    """Short samples that stand for long ones: most observed ones jump ahead, some to the end of the context.

    RoPE turns a key with its position, so matrices fitted to early positions alone do harm at late ones.
    """
    positions, room = torch.arange(length).repeat(sequences, 1), context - length
    far = [row for row in range(min(observed, sequences)) if row % _NEAR] if room > 0 else []
    for step, row in enumerate(far, 1):
        positions[row, length // _NEAR :] += min(round(length * (room / length) ** (step / len(far))), room)
    return positions


def _observed_attention(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **more: Any) -> Any:
    """For one sequence. Plain attention has neither sinks nor a soft cap, both of which notice if all scores move."""
    mask = attention_mask  # Some models pass it by that name.
    is_plain = more.get("s_aux") is None and not more.get("softcap")
    seen = query.new_ones(key.shape[2], key.shape[2], dtype=torch.bool).tril() if mask is None else mask[0, 0]
    if hasattr(module, "observe"):
        module.observe(is_plain, query[0], key[0], value[0], seen, more.get("scaling") or query.shape[-1] ** -0.5)
    if is_plain:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **more)
    own = import_module(type(module).__module__).eager_attention_forward
    return own(module, query, key, value, seen.to(query.dtype).log()[None, None], **more)[0], None


AttentionInterface.register(NAME, _observed_attention)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])


class CacheObserver:
    """It looks at the first `sequences` of the run."""

    def __init__(self, model: Any, sequences: int) -> None:
        self.sequences = sequences
        self.layers: dict[int, LayerCalibration] = {}
        self._keys: KeySamples | None = None
        self._latents: list[torch.Tensor] = []
        if getattr(model.config, "num_kv_shared_layers", 0):
            raise ValueError("snug cannot calibrate a model whose layers share their cache.")
        for index, layer in enumerate(model.layers):
            attention: Any = getattr(layer, "self_attn", None)
            if hasattr(attention, "kv_a_layernorm"):
                size = len(attention.kv_a_layernorm.weight)
                attention.kv_a_layernorm.register_forward_hook(partial(self._add_latent, 0))
                attention.kv_a_proj_with_mqa.register_forward_hook(partial(self._add_latent, size))
            elif attention is not None:
                attention.observe, model.config._attn_implementation = self._add_keys, NAME
            layer.register_forward_hook(partial(self._finish, index))

    def _add_latent(self, first: int, module: Any, inputs: Any, output: torch.Tensor) -> None:
        """The latent, or the rotary part that follows it."""
        if len(self._latents) < 2 * self.sequences:
            self._latents.append(output[..., first:].abs().max())

    def _add_keys(self, may_centre: bool, *sequence: Any) -> None:
        self._keys = self._keys or KeySamples(may_centre)
        if len(self._keys.parts) < self.sequences:
            self._keys.add(*sequence)

    def _finish(self, index: int, *_: Any) -> None:
        if self._keys is not None:
            self.layers[index] = self._keys.solve()
        elif self._latents:
            require_finite(*self._latents)
            scale = scale_for(float(max(self._latents)))
            self.layers[index] = LayerCalibration(torch.tensor([1.0, scale, scale]))
        self._keys, self._latents = None, []
