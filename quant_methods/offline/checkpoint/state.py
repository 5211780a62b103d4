"""The state of transformers' language model, from a checkpoint's tensors, by transformers' own conversions."""

import copy
from collections import defaultdict
from collections.abc import KeysView
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from quant_methods.offline.checkpoint.weights import Weights


class StoredState:
    """A key is a tensor's spelling in the model's state, and a name its spelling in the checkpoint."""

    def __init__(self, weights: Weights, model: Any) -> None:
        self._weights = weights
        self._model = model
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._converters = {pattern: converter for converter in converters for pattern in converter.source_patterns}

        self.embedding_name, key_prefix = self._find_embedding()
        self.prefix = "".join(f"{part}." for part in self.embedding_name.split(".")[:-2])  # Such as "model.".
        # By key, the names that it is made from, each with the pattern of the converter that takes it, if one does.
        self._sources: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        self._first_keys: dict[str, str] = {}  # A converter that makes several tensors is listed under the first.
        for name in sorted(weights.shards.tensors, key=dot_natural_key):
            if name.startswith(self.prefix):
                full_key, pattern = rename_source_key(name.removesuffix("_packed"), self._renamings, converters)
                self._add(full_key.removeprefix(key_prefix), name, pattern)

    def _find_embedding(self) -> tuple[str, str]:
        """Its name, and what comes before its key once that name has been renamed."""
        embedding = self._model.get_input_embeddings()
        key = next(f"{path}.weight" for path, module in self._model.named_modules() if module is embedding)
        for name in sorted(self._weights.shards.tensors, key=len):  # A drafter's embedding has a longer name.
            full_key, _ = rename_source_key(name, self._renamings, [])
            if f".{full_key}".endswith(f".{key}"):
                return name, full_key.removesuffix(key)
        raise self._weights.cannot_run_data(f"transformers needs {key}, which is not stored in that form")

    def _add(self, key: str, name: str, pattern: str | None) -> None:
        self._sources[key].append((name, pattern))
        first_target, *other_targets = self._converters[pattern].target_patterns if pattern else [key]
        self._first_keys[key] = key
        for target in other_targets:
            self._first_keys[key.replace(first_target, target)] = key

    def keys(self) -> KeysView[str]:
        return self._first_keys.keys()

    def read(self, key: str) -> torch.Tensor:
        first_key = self._first_keys[key]
        sources = self._sources[first_key]
        first_name, first_pattern = sources[0]
        if first_pattern is None:
            return self._weights.read(first_name)
        converter: Any = copy.deepcopy(self._converters[first_pattern])  # It holds the tensors that it is given.
        for name, pattern in sources:
            converter.add_tensor(first_key, name, pattern, self._weights.read(name))
        converted = converter.convert(first_key, model=self._model, config=self._model.config)[key]
        return converted[0] if isinstance(converted, list) else converted
