"""Calibrates a checkpoint's cache."""

import math
from pathlib import Path

import torch

from quant_methods.offline.calibration.experts import ExpertsFactory, StreamedExperts
from quant_methods.offline.calibration.file import Calibration
from quant_methods.offline.calibration.layerwise import Layerwise
from quant_methods.offline.calibration.observer import CacheObserver, spread_positions
from quant_methods.offline.checkpoint.weights import Weights


class Calibrator:
    """Passes all the rows through the model, and fits the cache to the first `cache_tokens` of their tokens.

    The constructor refuses a model or data that will not do, so a caller can make one before it writes anything.
    """

    def __init__(
        self,
        weights: Weights,
        rows: list[list[int]],
        cache_tokens: int,
        make_experts: ExpertsFactory = StreamedExperts,
    ) -> None:
        self.weights = weights
        self.rows = torch.tensor(rows)
        self.layerwise = Layerwise(weights, make_experts)

        config = self.layerwise.model.config
        if self.rows.max() >= config.vocab_size:
            raise ValueError(
                f"The data has the token {int(self.rows.max())}, and the model only {config.vocab_size:,} tokens; "
                "use the model's own tokenizer."
            )
        num_rows, length = self.rows.shape
        context = config.max_position_embeddings
        if length > context:
            raise ValueError(f"The model's context is {context} tokens; lower --sample-length to that.")

        num_observed = math.ceil(cache_tokens / length)
        self.observer = CacheObserver(self.layerwise.model, num_observed)
        self.positions = spread_positions(num_rows, length, num_observed, context)

    def run(self, model: str) -> Calibration:
        """`model` is the hub name or the folder, which the calibration records."""
        self.layerwise.run(self.rows, self.positions)
        # A folder goes by its last name, so that the file gives away no path.
        name = Path(model).resolve().name if Path(model).is_dir() else model
        identity = self.weights.identity()
        return Calibration(name, identity.fingerprint, self.observer.layers, identity.digest)
