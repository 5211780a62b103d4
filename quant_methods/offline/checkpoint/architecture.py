"""transformers' own configuration for a checkpoint. No code of the checkpoint's runs."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

_SAME_AS = {"kimi_k2": "deepseek_v3"}


def model_type_of(config: Mapping[str, Any]) -> str:
    given = str(config.get("model_type"))
    return _SAME_AS.get(given, given)


def is_implemented(config: Mapping[str, Any]) -> bool:
    return model_type_of(config) in CONFIG_MAPPING_NAMES


def _number(part: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(part["__float__"]) if "__float__" in part else part


def transformers_config(config: Mapping[str, Any]) -> Any:
    """That of the same model, unquantized."""
    given = json.loads(json.dumps(config), object_hook=_number)
    for part in (given, given.get("text_config") or {}):
        part.pop("quantization_config", None)
    vision = given.get("vision_config") or {}
    if "vt_num_hidden_layers" in vision:  # Kimi's name, which vLLM reads and transformers does not.
        vision["num_hidden_layers"] = vision["vt_num_hidden_layers"]
    del given["model_type"]
    # Not through AutoConfig, where vLLM puts classes of its own that transformers' models cannot take.
    return getattr(transformers, CONFIG_MAPPING_NAMES[model_type_of(config)])(**given)


@contextlib.contextmanager
def blaming_the_config() -> Iterator[None]:
    """Around building a model, where a bad value surfaces as an error of any class."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise ValueError(
            f"transformers cannot build a model from config.json ({type(error).__name__}: {cause}); mend that file."
        ) from None
