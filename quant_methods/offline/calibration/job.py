"""Calibrates a checkpoint's cache."""

import math
from pathlib import Path

import torch

from quant_methods.offline.calibration.experts import ExpertsFactory, StreamedExperts
from quant_methods.offline.calibration.file import Calibration
from quant_methods.offline.calibration.layerwise import Layerwise
from quant_methods.offline.calibration.observer import CacheObserver
from quant_methods.offline.calibration.seeded import spread_positions
from quant_methods.offline.checkpoint.weights import Weights


class Calibrator:
    """Passes rows of tokens through the model, and fits the cache to the first `cache_tokens` of them, if any.

    The constructor refuses a model that will not do, and `check` refuses rows, so both can come before any writing.
    """

    def __init__(self, weights: Weights, cache_tokens: int, make_experts: ExpertsFactory = StreamedExperts) -> None:
        self.weights = weights
        self.cache_tokens = cache_tokens
        self.layerwise = Layerwise(weights, make_experts)
        self.vocab_size: int = self.layerwise.model.config.vocab_size
        self.context: int = self.layerwise.model.config.max_position_embeddings
        self.observer = CacheObserver(self.layerwise.model) if cache_tokens else None

    def check(self, rows: list[list[int]]) -> None:
        largest_token = max(map(max, rows))
        if largest_token >= self.vocab_size:
            raise ValueError(
                f"The data has the token {largest_token}, and the model only {self.vocab_size:,} tokens; "
                "use the model's own tokenizer."
            )
        if len(rows[0]) > self.context:
            raise ValueError(f"The model's context is {self.context} tokens; lower --sample-length to that.")

    def run(self, rows: list[list[int]], model: str) -> Calibration:
        """`model` is the hub name or the folder, which the calibration records."""
        length = len(rows[0])
        num_observed = math.ceil(self.cache_tokens / length)
        if self.observer is not None:
            self.observer.num_sequences = num_observed
        self.layerwise.run(torch.tensor(rows), spread_positions(len(rows), length, num_observed, self.context))

        # A folder goes by its last name, so that the file gives away no path.
        name = Path(model).resolve().name if Path(model).is_dir() else model
        identity = self.weights.identity()
        layers = {} if self.observer is None else self.observer.layers
        return Calibration(name, identity.fingerprint, layers, identity.digest)
