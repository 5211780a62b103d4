"""transformers' own configuration for a checkpoint, and its names for the tensors. No code of the checkpoint's runs."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from quant_methods.offline.errors import one_line

_SAME_ARCHITECTURE_AS = {"kimi_k2": "deepseek_v3"}


def model_type_of(config: Mapping[str, Any]) -> str:
    model_type = str(config.get("model_type"))
    return _SAME_ARCHITECTURE_AS.get(model_type, model_type)


def is_implemented(config: Mapping[str, Any]) -> bool:
    return model_type_of(config) in CONFIG_MAPPING_NAMES


def _decode_float(json_object: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    if "__float__" in json_object:
        return float(json_object["__float__"])
    return json_object


def transformers_config(config: Mapping[str, Any]) -> Any:
    """transformers' configuration of the same model, unquantized."""
    fields = json.loads(json.dumps(config), object_hook=_decode_float)  # This is also a deep copy.
    del fields["model_type"]
    fields.pop("quantization_config", None)
    text_fields = fields.get("text_config") or {}
    text_fields.pop("quantization_config", None)
    vision_fields = fields.get("vision_config") or {}
    if "vt_num_hidden_layers" in vision_fields:  # This is Kimi's name, which vLLM reads and transformers does not.
        vision_fields["num_hidden_layers"] = vision_fields["vt_num_hidden_layers"]
    # AutoConfig will not do, because vLLM puts classes of its own there, which transformers' models cannot take.
    config_class = getattr(transformers, CONFIG_MAPPING_NAMES[model_type_of(config)])
    return config_class(**fields)


def key_renamer(model: Any) -> Callable[[str], str]:
    """Returns a function that turns a tensor's name in a checkpoint into its key in transformers' model."""
    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]

    def rename(name: str) -> str:
        key, _ = rename_source_key(name, renamings, [])
        return key

    return rename


@contextlib.contextmanager
def blaming_the_config() -> Iterator[None]:
    """Goes around the building of a model, where a bad value in config.json surfaces as an error of any class."""
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise ValueError(f"transformers cannot build a model from config.json ({cause}); mend that file.") from None
