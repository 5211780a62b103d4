"""Whether a checkpoint holds the tensors that its config.json describes. Only the shards' headers are read."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key, revert_weight_conversion

from quant_methods.formats import source_of
from quant_methods.offline.checkpoint.architecture import (
    blaming_the_config,
    is_implemented,
    model_type_of,
    transformers_config,
)
from quant_methods.offline.checkpoint.weights import FP8_SCALE, Weights

_CODES_PER_WORD = 8
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(.*)")
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# Their drafter is one more layer like the last, with these beside it. transformers does not build it.
_WITH_MTP_LAYER = {"deepseek_v3", "deepseek_v32", "glm_moe_dsa", "glm4_moe", "glm4_moe_lite"}
_MTP_TENSORS = ("enorm.weight", "hnorm.weight", "eh_proj.weight", "shared_head.norm.weight")


class _Expected(NamedTuple):
    name: str  # As transformers would save it.
    shape: list[int] | None  # None is not checked.


def require_whole(weights: Weights) -> None:
    """Of a model that transformers does not implement, only the scales and the experts can be checked."""
    _require_described_format(weights)
    missing = list(_missing_scales(weights))
    if (model := _empty_model(weights.config)) is not None:
        missing += _Comparison(weights, model).missing()
    _refuse_missing(weights, missing or list(_missing_in_experts(weights)))
    _require_described_groups(weights)


def _refuse_missing(weights: Weights, names: list[str]) -> None:
    if names:
        more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        raise ValueError(
            f"{weights.shards.folder} lacks the tensor {names[0]}{more}. Either a part of the checkpoint is lost, "
            "or its config.json describes another model; get all of its files from one source."
        )


def _mismatch(weights: Weights, finding: str) -> ValueError:
    return ValueError(
        f"The config.json of {weights.shards.folder} does not match its weights: {finding}; "
        "use the config.json that they were saved with."
    )


def _quantized(weights: Weights) -> list[str]:
    return [
        name
        for name, entry in weights.shards.tensors.items()
        if name.endswith(".weight_packed") or (name.endswith(".weight") and entry.dtype.startswith("F8"))
    ]


def _require_described_format(weights: Weights) -> None:
    quantized = _quantized(weights)
    if quantized and not weights.quantization:
        raise _mismatch(weights, f"it has no quantization_config, and {quantized[0]} is quantized")
    if weights.quantization and not quantized:
        raise _mismatch(weights, "it has a quantization_config, and no weight is quantized")


def _missing_scales(weights: Weights) -> Iterator[str]:
    tensors = weights.shards.tensors
    for name in _quantized(weights):
        module = name.rpartition(".")[0]
        if name.endswith("_packed"):
            yield from (part for part in (f"{module}.weight_scale", f"{module}.weight_shape") if part not in tensors)
        elif not any(scale in tensors for scale in (name + FP8_SCALE, name + "_scale", f"{module}.scale")):
            in_blocks = weights.block and (weights.quantization or {})["quant_method"] == "fp8"
            yield name + (FP8_SCALE if in_blocks else "_scale")


def _require_described_groups(weights: Weights) -> None:
    """The experts' scales show it, if there are experts."""
    tensors, group_size = weights.shards.tensors, source_of(weights.quantization).group_size
    for name in weights.experts or tensors:
        shape = tensors[name].shape
        if name.endswith(".weight_packed") and group_size:
            scale = name.removesuffix("_packed") + "_scale"
            expected = [shape[0], math.ceil(shape[-1] * _CODES_PER_WORD / group_size)]
        elif name + FP8_SCALE in tensors and weights.block:
            scale = name + FP8_SCALE
            expected = [math.ceil(size / step) for size, step in zip(shape, weights.block, strict=False)]
        else:
            continue
        if len(shape) == 2 and tensors[scale].shape != expected:
            raise _mismatch(weights, f"{scale} has the shape {tensors[scale].shape}, and it describes {expected}")


def _missing_in_experts(weights: Weights) -> Iterator[str]:
    """A layer's experts are alike. This also reaches a drafter's, wherever it is stored."""
    parts: dict[str, set[str]] = {}
    counts: dict[str, int] = {}
    for name in weights.experts:
        if found := _EXPERT.fullmatch(name):
            stem, expert, part = found.groups()
            parts.setdefault(stem, set()).add(part)
            counts[stem] = max(counts.get(stem, 0), int(expert) + 1)
    for stem, count in counts.items():
        names = (f"{stem}.{expert}.{part}" for expert in range(count) for part in sorted(parts[stem]))
        yield from (name for name in names if name not in weights.shards.tensors)


def _empty_model(config: Mapping[str, Any]) -> Any:
    """None if transformers does not implement it."""
    if not is_implemented(config):
        return None
    with blaming_the_config(), torch.device("meta"):
        own = transformers_config(config)
        classes = [getattr(transformers, name) for name in own.architectures or () if hasattr(transformers, name)]
        for mapping in (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
            if type(own) in mapping:
                classes.append(mapping[type(own)])
        return classes[0]._from_config(own) if classes else None


class _Comparison:
    """With transformers' own model. One tensor has several spellings, so names are compared as its keys."""

    def __init__(self, weights: Weights, model: Any) -> None:
        self.weights = weights
        self.model = model
        rules = get_model_conversion_mapping(self.model)
        self.renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self.stored = {self._key(name): name for name in sorted(weights.shards.tensors)}
        self.unstacked = {found[1] for key in self.stored if (found := _EXPERT.fullmatch(key))}

    def _short(self, key: str) -> str:
        return key.removeprefix(f"{self.model.base_model_prefix}.")

    def _key(self, name: str) -> str:
        renamed, _ = rename_source_key(name.removesuffix("_packed"), self.renamings, [])
        return self._short(renamed)

    def missing(self) -> list[str]:
        """Raises for a tensor that is there, but not as described."""
        language, others = self._parts()
        expected = self._expected(language)
        expected |= self._expected_of_drafter(expected)
        self._require_no_more_layers(expected)
        for key, tensor in expected.items():
            if key in self.stored and tensor.shape:
                self._require_shape(self.stored[key], tensor.shape)
        # A checkpoint that is meant for text alone may leave out all of its towers.
        towers = self._expected(others)
        if not towers.keys().isdisjoint(self.stored):
            expected |= towers
        return self._names({key: tensor for key, tensor in expected.items() if key not in self.stored})

    def _names(self, missing: dict[str, _Expected]) -> list[str]:
        """Each is spelled as its like in another layer or expert is, if there is one."""
        likes = {_NUMBER.sub("0", key): name for key, name in self.stored.items()}
        names = []
        for key, tensor in missing.items():
            numbers = _NUMBER.findall(key)
            pieces = _NUMBER.split(likes.get(_NUMBER.sub("0", key), ""))
            if numbers and len(pieces) == len(numbers) + 1:
                names.append("".join(map(str.__add__, pieces, [*numbers, ""])))
            else:
                names.append(tensor.name)
        return names

    def _parts(self) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        """The tensors of the language model, and those of any towers beside it."""
        optional = self.model._keys_to_ignore_on_load_missing or ()
        state = {
            key: tensor
            for key, tensor in self.model.state_dict().items()
            if key not in self.model.all_tied_weights_keys and not any(re.search(rule, key) for rule in optional)
        }
        if "text_config" not in self.weights.config:
            return state, {}
        decoder = self.model.get_decoder()
        path = next(name for name, module in self.model.named_modules() if module is decoder)
        language = {key: tensor for key, tensor in state.items() if key.startswith((path, "lm_head."))}
        return language, {key: tensor for key, tensor in state.items() if key not in language}

    def _expected(self, state: dict[str, torch.Tensor]) -> dict[str, _Expected]:
        expected: dict[str, _Expected] = {}
        in_other_form = {}
        for key, tensor in state.items():
            if self._short(key) in self.stored:
                expected[self._short(key)] = _Expected(self.stored[self._short(key)], list(tensor.shape))
            else:
                in_other_form[key] = tensor
        for name, tensor in revert_weight_conversion(self.model, in_other_form).items():
            key = self._key(name)
            stem, _, stack = key.rpartition(".")
            if stack in _STACKS and stem in self.unstacked:
                expected |= self._each_expert(stem, _STACKS[stack], len(tensor))
            else:
                expected[key] = _Expected(name, list(tensor.shape))
        return expected

    def _each_expert(self, stem: str, parts: tuple[str, ...], count: int) -> dict[str, _Expected]:
        """Of a model that stacks them, in a compressed checkpoint, which cannot."""
        keys = (f"{stem}.{expert}.{part}.weight" for expert in range(count) for part in parts)
        return {key: _Expected(key, None) for key in keys}

    def _expected_of_drafter(self, expected: dict[str, _Expected]) -> dict[str, _Expected]:
        """Many checkpoints leave it out, but none has a part of it."""
        if model_type_of(self.weights.config) not in _WITH_MTP_LAYER:
            return {}
        count = self.model.config.num_hidden_layers
        last, drafter = f"layers.{count - 1}.", f"layers.{count}."
        if not self._drafter_layers() or not any(key.startswith(drafter) for key in self.stored):
            return {}
        keys = [key.replace(last, drafter) for key in expected if key.startswith(last)]
        keys += [drafter + name for name in _MTP_TENSORS]
        return {key: _Expected(f"{self.model.base_model_prefix}.{key}", None) for key in keys}

    def _drafter_layers(self) -> int:
        """The most that there may be. A config.json often loses this count, while the weights keep the layers."""
        text = self.weights.text_config
        described = max(text.get(key) or 0 for key in ("num_nextn_predict_layers", "num_mtp_modules"))
        stored = sum(key.endswith(".eh_proj.weight") for key in self.stored)
        return max(described, stored)

    def _require_no_more_layers(self, expected: dict[str, _Expected]) -> None:
        layers = [found for key in expected if (found := _LAYER.search(key))]
        if not layers:
            return
        count = max(int(found[1]) for found in layers) + 1
        described = self.weights.text_config.get("num_hidden_layers", count)
        stem = layers[0].string[: layers[0].start(1)]
        surplus = f"{stem}{max(count, described + self._drafter_layers())}."
        for key, name in self.stored.items():
            if key.startswith(surplus):
                raise _mismatch(self.weights, f"it describes {described} layers, and they have {name}")

    def _require_shape(self, name: str, expected: list[int]) -> None:
        entry = self.weights.shards.tensors[name]
        shape = entry.shape
        if name.endswith("_packed"):
            shape = [*shape[:-1], shape[-1] * _CODES_PER_WORD]
        elif entry.dtype in ("I8", "U8"):  # DeepSeek V4 has two FP4 numbers in each.
            return
        # Makers differ on axes of size 1.
        if [size for size in shape if size != 1] != [size for size in expected if size != 1]:
            raise _mismatch(self.weights, f"{name} has the shape {shape}, and it describes {expected}")
