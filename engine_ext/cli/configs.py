"""A checkpoint's config.json."""

import json
from pathlib import Path
from typing import Any


class Config(dict[str, Any]):
    def size(self, *names: str, default: int | None = None) -> int:
        """The first of these that is set. Makers have several names for one size."""
        name = next((name for name in names if self.get(name) is not None), None)
        if name is None and default is not None:
            return default
        if name is None or type(self[name]) is not int or self[name] < (0 if default == 0 else 1):
            found = "lacks it" if name is None else f"has {self[name]!r}"
            raise ValueError(f'"{name or names[0]}" must be a whole number above 0, and config.json {found}.')
        return self[name]


def read_config(model: str) -> Config:
    from huggingface_hub import hf_hub_download

    path = Path(model) / "config.json" if Path(model).is_dir() else Path(model)
    try:
        content = (path if Path(model).exists() else Path(hf_hub_download(model, "config.json"))).read_bytes()
    except Exception as error:  # The hub's errors have no common class.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"Cannot read the config.json of {model} ({cause}); give a folder or a hub name.") from error
    try:
        config = json.loads(content)
    except ValueError as error:
        raise ValueError(f"The config.json of {model} is not JSON ({error}); download it again.") from error
    if not isinstance(config, dict):
        raise ValueError(f"The config.json of {model} is not a JSON object; download it again.")
    return Config(config)
