"""Calibrates a checkpoint's cache."""

from collections.abc import Callable
from pathlib import Path

import torch

from quant_methods.offline.calibration.experts import StreamedExperts
from quant_methods.offline.calibration.file import Calibration
from quant_methods.offline.calibration.layerwise import Layerwise
from quant_methods.offline.calibration.observer import CacheObserver, spread_positions
from quant_methods.offline.checkpoint.weights import Weights


class Calibrator:
    """All the rows pass through the experts, and the cache is fitted to the first `cache_tokens` of them.

    A model is refused as this is made, before a caller has written anything.
    """

    def __init__(
        self,
        weights: Weights,
        rows: list[list[int]],
        cache_tokens: int,
        experts: Callable[..., StreamedExperts] = StreamedExperts,
    ) -> None:
        self.weights, self.rows, self.layerwise = weights, torch.tensor(rows), Layerwise(weights, experts)
        config, length = self.layerwise.model.config, len(rows[0])
        if self.rows.max() >= config.vocab_size:
            raise ValueError(
                f"The data has the token {int(self.rows.max())}, and the model only {config.vocab_size:,} tokens; "
                "use the model's own tokenizer."
            )
        if length > (context := config.max_position_embeddings):
            raise ValueError(f"The model's context is {context} tokens; lower --sample-length to that.")
        self.observer = CacheObserver(self.layerwise.model, observed := -(-cache_tokens // length))
        self.positions = spread_positions(len(rows), length, observed, context)

    def run(self, model: str) -> Calibration:
        self.layerwise.run(self.rows, self.positions)
        # A folder goes by its last name, so that the file gives away no path.
        name = Path(model).resolve().name if Path(model).is_dir() else model
        identity = self.weights.identity()
        return Calibration(name, identity.fingerprint, self.observer.layers, identity.digest)
