"""Compares a checkpoint's tensors with those of transformers' model for its config.json.

One tensor has several spellings. Here a *name* is its spelling in a checkpoint, and a *key* is its spelling in the
model's state, without the model's prefix. Tensors are compared by their keys, and reported by their names.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from quant_methods.kernels.int4 import CODES_PER_WORD
from quant_methods.offline.checkpoint.architecture import (
    blaming_the_config,
    is_implemented,
    key_renamer,
    model_type_of,
    transformers_config,
)
from quant_methods.offline.checkpoint.experts import MATRICES_OF_STACK
from quant_methods.offline.checkpoint.weights import MXFP4_SUFFIX, Weights

EXPERT_TENSOR = re.compile(r"(?P<stem>.*\.experts)\.(?P<expert>\d+)\.(?P<part>.*)")
_LAYER = re.compile(r"(?:^|\.)layers\.(?P<index>\d+)\.")
_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")  # It finds the index of a layer or of an expert.
# The drafter of these models is one more layer like the last, with these tensors beside it. transformers does not build
# it.
_MODELS_WITH_MTP_LAYER = {"deepseek_v3", "deepseek_v32", "glm_moe_dsa", "glm4_moe", "glm4_moe_lite"}
_MTP_TENSORS = ("enorm.weight", "hnorm.weight", "eh_proj.weight", "shared_head.norm.weight")

_State = dict[str, torch.Tensor]


class _Expected(NamedTuple):
    name: str  # transformers would save the tensor under this name.
    shape: list[int] | None  # It is None where the shape is not checked.


def compare_with_transformers(weights: Weights) -> list[str]:
    """Returns the names of the missing tensors, and raises for a tensor that is there, but not as described.

    It finds nothing if transformers does not implement the model.
    """
    model = _empty_model(weights.config)
    if model is None:
        return []
    return _Comparison(weights, model).run()


def has_gates_first(config: Mapping[str, Any]) -> bool:
    """Whether transformers knows that a stack has all of an expert's gate rows before its up rows."""
    model = _empty_model(config)
    return model is not None and all(vars(module).get("is_concatenated", True) for module in model.modules())


def _empty_model(config: Mapping[str, Any]) -> Any:
    if not is_implemented(config):
        return None
    with blaming_the_config(), torch.device("meta"):
        model_config = transformers_config(config)
        model_class = _model_class(model_config)
        if model_class is None:
            return None
        return model_class._from_config(model_config)


def _model_class(model_config: Any) -> Any:
    """The class that config.json names, if transformers has it, or else transformers' default for the model type."""
    for name in model_config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    for mapping in (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(model_config) in mapping:
            return mapping[type(model_config)]
    return None


def _without_indices(key: str) -> str:
    """This is the same for a tensor and its counterparts in other layers and experts."""
    return _INDEX.sub("0", key)


def _with_indices(name: str, indices: list[str]) -> str:
    remaining = iter(indices)
    return _INDEX.sub(lambda _: next(remaining), name)


def _squeezed(shape: list[int]) -> list[int]:
    return [size for size in shape if size != 1]


class _Comparison:
    def __init__(self, weights: Weights, model: Any) -> None:
        self.weights = weights
        self.model = model
        self.rename = key_renamer(model)
        self.stored_names = {self._key_of(name): name for name in sorted(weights.shards.tensors)}
        # These are the stems, such as "layers.0.mlp.experts", under which each expert has tensors of its own.
        self.unstacked_stems = set()
        for key in self.stored_names:
            match = EXPERT_TENSOR.fullmatch(key)
            if match:
                self.unstacked_stems.add(match["stem"])

    def _without_prefix(self, full_key: str) -> str:
        return full_key.removeprefix(f"{self.model.base_model_prefix}.")

    def _key_of(self, name: str) -> str:
        return self._without_prefix(self.rename(name.removesuffix("_packed").removesuffix(MXFP4_SUFFIX)))

    def run(self) -> list[str]:
        language_state, towers_state = self._split_state()
        expected = self._expected_of(language_state)
        expected |= self._expected_of_drafter(expected)
        self._require_no_surplus_layer(expected)
        for key, tensor in expected.items():
            if key in self.stored_names and tensor.shape:
                self._require_shape(self.stored_names[key], tensor.shape)

        # A checkpoint that is meant for text alone may leave out all of its towers.
        expected_of_towers = self._expected_of(towers_state)
        if any(key in self.stored_names for key in expected_of_towers):
            expected |= expected_of_towers

        missing = {key: tensor for key, tensor in expected.items() if key not in self.stored_names}
        return self._names_of_missing(missing)

    def _names_of_missing(self, missing: dict[str, _Expected]) -> list[str]:
        """Spells each as the checkpoint spells its counterpart in another layer or expert, if there is one."""
        counterparts = {_without_indices(key): name for key, name in self.stored_names.items()}
        names = []
        for key, tensor in missing.items():
            indices = _INDEX.findall(key)
            counterpart = counterparts.get(_without_indices(key), "")
            if indices and len(_INDEX.findall(counterpart)) == len(indices):
                names.append(_with_indices(counterpart, indices))
            else:
                names.append(tensor.name)
        return names

    def _required_state(self) -> _State:
        optional_patterns = self.model._keys_to_ignore_on_load_missing or ()
        state = {}
        for full_key, tensor in self.model.state_dict().items():
            is_tied = full_key in self.model.all_tied_weights_keys
            is_optional = any(re.search(pattern, full_key) for pattern in optional_patterns)
            if not is_tied and not is_optional:
                state[full_key] = tensor
        return state

    def _split_state(self) -> tuple[_State, _State]:
        """The tensors of the language model, and those of any vision or audio towers beside it."""
        state = self._required_state()
        if "text_config" not in self.weights.config:
            return state, {}
        decoder = self.model.get_decoder()
        decoder_path = next(path for path, module in self.model.named_modules() if module is decoder)
        language_state = {}
        towers_state = {}
        for full_key, tensor in state.items():
            if full_key.startswith((decoder_path, "lm_head.")):
                language_state[full_key] = tensor
            else:
                towers_state[full_key] = tensor
        return language_state, towers_state

    def _expected_of(self, state: _State) -> dict[str, _Expected]:
        """A tensor may be stored as the model holds it, or else in the form in which transformers would save it."""
        expected: dict[str, _Expected] = {}
        not_stored_as_held = {}
        for full_key, tensor in state.items():
            key = self._without_prefix(full_key)
            if key in self.stored_names:
                expected[key] = _Expected(self.stored_names[key], list(tensor.shape))
            else:
                not_stored_as_held[full_key] = tensor

        for name, tensor in revert_weight_conversion(self.model, not_stored_as_held).items():
            key = self._key_of(name)
            stem, _, stack = key.rpartition(".")
            if stack in MATRICES_OF_STACK and stem in self.unstacked_stems:
                expected |= self._expected_of_unstacked(stem, stack, num_experts=len(tensor))
            else:
                expected[key] = _Expected(name, list(tensor.shape))
        return expected

    def _expected_of_unstacked(self, stem: str, stack: str, num_experts: int) -> dict[str, _Expected]:
        """A compressed checkpoint has a tensor for each matrix, even where transformers would save a stack."""
        expected = {}
        for expert in range(num_experts):
            for matrix in MATRICES_OF_STACK[stack]:
                key = f"{stem}.{expert}.{matrix}.weight"
                expected[key] = _Expected(key, None)
        return expected

    def _expected_of_drafter(self, expected: dict[str, _Expected]) -> dict[str, _Expected]:
        """Many checkpoints leave the drafter out, but one that has a part of it must have all of it."""
        if model_type_of(self.weights.config) not in _MODELS_WITH_MTP_LAYER:
            return {}
        num_layers = self.model.config.num_hidden_layers
        last_layer = f"layers.{num_layers - 1}."
        drafter = f"layers.{num_layers}."
        if not self._max_drafter_layers() or not any(key.startswith(drafter) for key in self.stored_names):
            return {}
        keys = [key.replace(last_layer, drafter) for key in expected if key.startswith(last_layer)]
        keys += [drafter + name for name in _MTP_TENSORS]
        return {key: _Expected(f"{self.model.base_model_prefix}.{key}", None) for key in keys}

    def _max_drafter_layers(self) -> int:
        """A config.json often loses this count while the weights keep the layers, so the weights count too."""
        config = self.weights.text_config
        num_described = max(config.get("num_nextn_predict_layers") or 0, config.get("num_mtp_modules") or 0)
        num_stored = sum(key.endswith(".eh_proj.weight") for key in self.stored_names)
        return max(num_described, num_stored)

    def _require_no_surplus_layer(self, expected: dict[str, _Expected]) -> None:
        matches = [match for match in map(_LAYER.search, expected) if match]
        if not matches:
            return
        num_expected = max(int(match["index"]) for match in matches) + 1
        num_described = self.weights.text_config.get("num_hidden_layers", num_expected)
        first_surplus = max(num_expected, num_described + self._max_drafter_layers())
        example = matches[0]
        stem = example.string[: example.start("index")]  # Such as "language_model.layers.".
        for key, name in self.stored_names.items():
            if key.startswith(f"{stem}{first_surplus}."):
                raise self.weights.config_mismatch(f"it describes {num_described} layers, and they have {name}")

    def _require_shape(self, name: str, expected: list[int]) -> None:
        info = self.weights.shards.tensors[name]
        shape = info.shape
        if info.dtype in ("I8", "U8"):  # There are two FP4 numbers in each byte.
            return
        if name.endswith("_packed"):
            shape = [*shape[:-1], shape[-1] * CODES_PER_WORD]
        if _squeezed(shape) != _squeezed(expected):  # Makers differ on axes of size 1.
            raise self.weights.config_mismatch(f"{name} has the shape {shape}, and it describes {expected}")
