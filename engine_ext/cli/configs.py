"""A checkpoint's config.json."""

import json
import os
from pathlib import Path
from typing import Any

from quant_methods.formats import source_of
from quant_methods.offline.errors import one_line
from quant_methods.offline.nesting import TOO_DEEP, is_too_deep
from quant_methods.options import NAME


class Config(dict[str, Any]):
    """The contents of a config.json, or of one of its parts."""

    def size(self, *names: str, default: int | None = None) -> int:
        """The value of the first of these keys that is set. Makers have several names for one size.

        It must be above 0, unless the default is 0 too.
        """
        minimum = 0 if default == 0 else 1
        for name in names:
            value = self.get(name)
            if value is None:
                continue
            if type(value) is not int or value < minimum:
                raise ValueError(f'"{name}" must be a whole number above 0, and config.json has {value!r}.')
            return value
        if default is None:
            raise ValueError(f'"{names[0]}" must be a whole number above 0, and config.json lacks it.')
        return default


def _find_config(model: str, revision: str | None) -> Path:
    from huggingface_hub import constants, hf_hub_download

    if os.path.isdir(model):
        return Path(model) / "config.json"
    if os.path.exists(model):
        return Path(model)
    try:
        return Path(hf_hub_download(model, "config.json", revision=revision))
    except Exception as error:  # The hub's errors have no common class.
        name = f"{model} at the revision {revision}" if revision else model
        if constants.HF_HUB_OFFLINE:
            cause = "it is neither a folder nor in the cache, and HF_HUB_OFFLINE is set"
        else:
            cause = "it is not a folder, and the hub says: " + one_line(error, max_length=400).rstrip(".")
        raise ValueError(f"Cannot read the config.json of {name}: {cause}.") from error


def _require_readable_parts(model: str, config: dict[str, Any]) -> None:
    """Checks the parts that every command looks into."""
    for name in ("text_config", "vision_config", "quantization_config", NAME):
        if not isinstance(config.get(name), dict | None):
            raise ValueError(f"In the config.json of {model}, {name} is malformed: it is not an object; mend it.")
    for part in (config, config.get("text_config") or {}):
        try:
            source_of(part.get("quantization_config"))
        except (AttributeError, TypeError) as error:
            raise ValueError(
                f"In the config.json of {model}, quantization_config is malformed ({error!r}); mend it."
            ) from None


def read_config(model: str, revision: str | None = None) -> Config:
    """`model` is a folder, a hub name, or the path of the file itself."""
    path = _find_config(model, revision)
    too_deep = f"The config.json of {model} is no model's: {TOO_DEEP}; replace it."
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(f"Cannot read the config.json of {model} ({error.strerror}: {path}).") from error
    except RecursionError:
        raise ValueError(too_deep) from None
    except ValueError as error:
        raise ValueError(f"The config.json of {model} is not JSON ({error}); mend or replace it.") from error
    if not isinstance(config, dict):
        raise ValueError(f"The config.json of {model} is not a JSON object; replace it.")
    if is_too_deep(config):
        raise ValueError(too_deep)
    _require_readable_parts(model, config)
    return Config(config)
