"""The part of a job that runs tokens through the model, and rounds each layer's experts by GPTQ as they reach it."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from quant_methods.offline.calibration.data import CACHE_TOKENS
from quant_methods.offline.calibration.file import IN_CHECKPOINT
from quant_methods.offline.calibration.job import Calibrator
from quant_methods.offline.calibration.own_text import own_rows
from quant_methods.offline.checkpoint.weights import Weights
from quant_methods.offline.compression.experts import make_experts
from quant_methods.offline.compression.layer_errors import LayerErrors
from quant_methods.offline.compression.output import Output

# Both stay in the output, as a record of how it was made. A resumed run reads them instead of making them again.
_OWN_TOKENS = "snug/own_tokens.json"
_LAYER_ERRORS = "snug/layer_errors.json"


class Rounding:
    """The constructor refuses a model that will not do, so a caller can make one before it writes anything."""

    def __init__(self, weights: Weights, group_size: int, output: Output, fits_the_cache: bool) -> None:
        self._weights = weights
        self._output = output
        self._fits_the_cache = fits_the_cache
        cache_tokens = CACHE_TOKENS if fits_the_cache else 0
        self.calibrator = Calibrator(weights, cache_tokens, partial(make_experts, output, group_size))

    def own_rows(self, num_tokens: int, length: int) -> list[list[int]]:
        length = min(length, self.calibrator.context)
        return self._once(_OWN_TOKENS, partial(own_rows, self._weights, num_tokens, length))

    def run(self, rows: list[list[int]], model: str) -> dict[int, float]:
        """Writes a file of experts for each layer, and perhaps the cache's calibration. Returns each layer's error."""
        errors = self._once(_LAYER_ERRORS, partial(self._round_every_layer, rows, model))
        return {int(index): error for index, error in errors.items()}

    def _round_every_layer(self, rows: list[list[int]], model: str) -> dict[int, float]:
        errors = LayerErrors(self.calibrator.layerwise.model)
        calibration = self.calibrator.run(rows, model)
        if self._fits_the_cache:
            self._output.write(IN_CHECKPOINT, calibration.write)
        return errors.by_layer

    def _once(self, name: str, compute: Callable[[], object]) -> Any:
        """The value goes through its JSON file, and is computed only if that is not there yet."""
        path = self._output.folder / name
        if not path.exists():
            content = json.dumps(compute()).encode()
            self._output.write(name, partial(Path.write_bytes, data=content))
        return json.loads(path.read_bytes())
