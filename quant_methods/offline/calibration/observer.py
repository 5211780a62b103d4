"""Watches attention in a layerwise run, and calibrates each layer's cache as the run leaves it."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from quant_methods.offline.calibration.file import LayerCalibration
from quant_methods.offline.calibration.keys import KeyTransformFitter, fp8_scale_for
from quant_methods.offline.calibration.layerwise import mixer_of
from quant_methods.offline.checkpoint.weights import require_finite
from quant_methods.options import NAME


def _observed_attention(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **kwargs: Any) -> Any:
    """An attention function for transformers, which shows its inputs to the observer. It gets one sequence at a time.

    `query`, `key` and `value` are [1, heads, tokens, head size]. Some models pass `attention_mask` by that name.
    """
    has_sinks = kwargs.get("s_aux") is not None
    is_plain = not has_sinks and not kwargs.get("softcap")
    if attention_mask is None:
        num_tokens = key.shape[2]
        visible = query.new_ones(num_tokens, num_tokens, dtype=torch.bool).tril()
    else:
        visible = attention_mask[0, 0]

    if hasattr(module, "observe"):  # `CacheObserver` sets it on the modules that it watches.
        softmax_scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
        # Centring the keys moves all of a query's scores by one amount. Sinks and a soft cap would both notice that.
        module.observe(query[0], key[0], value[0], visible, softmax_scale, may_centre=is_plain)

    if is_plain:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **kwargs)
    # Only the model's own attention function knows its sinks or its soft cap.
    eager_attention = import_module(type(module).__module__).eager_attention_forward
    additive_mask = visible.to(query.dtype).log()[None, None]
    output, _probabilities = eager_attention(module, query, key, value, additive_mask, **kwargs)
    return output, None


AttentionInterface.register(NAME, _observed_attention)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])


def _pairs_apart(heads: torch.Tensor) -> torch.Tensor:
    """The even channels, and then the odd ones."""
    return heads.unflatten(-1, (-1, 2)).mT.flatten(-2)


class CacheObserver:
    """Looks at the first `num_sequences` of a run. When the run ends, `layers` has each layer's calibration."""

    def __init__(self, model: Any) -> None:
        self.num_sequences = 0  # It is set before the run.
        self.layers: dict[int, LayerCalibration] = {}
        # These two hold what has been seen of the layer that is running: the first for GQA, the second for MLA.
        self._fitter: KeyTransformFitter | None = None
        self._latent_absmaxes: list[torch.Tensor] = []

        # vLLM reorders Llama 4's query and key channels as it loads them, and a calibration is for the keys in vLLM.
        self._is_reordered = model.config.model_type == "llama4_text"
        if getattr(model.config, "num_kv_shared_layers", 0):  # Only some models' configurations have this key.
            raise ValueError("snug cannot calibrate a model whose layers share their cache.")
        for index, layer in enumerate(model.layers):
            attention = mixer_of(layer)
            is_mla = hasattr(attention, "kv_a_layernorm")
            if is_mla:
                self._watch_mla(attention)
            elif attention is not None:  # A recurrent layer never calls it.
                attention.observe = self._observe_gqa
                model.config._attn_implementation = NAME
            layer.register_forward_hook(partial(self._finish_layer, index))

    def _watch_mla(self, attention: Any) -> None:
        """MLA caches the latent after its norm, and the rotary part that follows the latent in the projection."""
        latent_size = len(attention.kv_a_layernorm.weight)
        attention.kv_a_layernorm.register_forward_hook(partial(self._observe_mla, first_column=0))
        attention.kv_a_proj_with_mqa.register_forward_hook(partial(self._observe_mla, first_column=latent_size))

    def _observe_mla(self, _module: Any, _inputs: Any, output: torch.Tensor, first_column: int) -> None:
        if len(self._latent_absmaxes) < 2 * self.num_sequences:  # Each sequence passes two hooks.
            cached = output[..., first_column:]  # It is empty in a model that has no rotary part.
            self._latent_absmaxes.append(cached.abs().max() if cached.numel() else output.new_zeros(()))

    def _observe_gqa(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        visible: torch.Tensor,
        softmax_scale: float,
        may_centre: bool,
    ) -> None:
        if self._is_reordered:
            query, key = _pairs_apart(query), _pairs_apart(key)
        if self._fitter is None:
            self._fitter = KeyTransformFitter(may_centre)
        if self._fitter.num_sequences < self.num_sequences:
            self._fitter.add(query, key, value, visible, softmax_scale)

    def _finish_layer(self, index: int, *_: Any) -> None:
        if self._fitter is not None:
            self.layers[index] = self._fitter.fit()
        elif self._latent_absmaxes:
            require_finite(*self._latent_absmaxes)
            scale = fp8_scale_for(float(max(self._latent_absmaxes)))
            self.layers[index] = LayerCalibration(torch.tensor([1.0, scale, scale]))
        self._fitter = None
        self._latent_absmaxes = []
