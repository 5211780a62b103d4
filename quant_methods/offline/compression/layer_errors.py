"""Measures what the rounding of each layer's experts costs.

A layer's error is the change that the rounding makes to a token's hidden state, as a share of that state's length. It
is the root mean square over the first tokens of the data.
"""

from functools import partial
from typing import Any

import torch

from quant_methods.offline.compression.experts import RoundedExperts


class LayerErrors:
    """Watches a layerwise run. When that ends, `by_layer` has the error of each layer that was rounded."""

    def __init__(self, model: Any) -> None:
        self.by_layer: dict[int, float] = {}
        # Granite scales what a layer adds to the hidden state. Other models' configurations lack the key.
        self._multiplier = getattr(model.config, "residual_multiplier", 1.0)
        for index, layer in enumerate(model.layers):
            for experts in layer.modules():
                if isinstance(experts, RoundedExperts):
                    layer.register_forward_hook(partial(self._finish_layer, index, experts))

    def _finish_layer(self, index: int, experts: RoundedExperts, _layer: Any, _inputs: Any, output: Any) -> None:
        states = output if isinstance(output, torch.Tensor) else output[0]
        lengths = states.flatten(0, 1)[: len(experts.changes)].flatten(1).float().norm(dim=1)
        shares = self._multiplier * experts.changes / lengths.clamp(min=torch.finfo().tiny)
        self.by_layer[index] = float(f"{shares.square().mean().sqrt():.3g}")
