"""A checkpoint's files. They are only read, and all are checked before anything is written."""

from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open

INDEX = "model.safetensors.index.json"
_OTHER_WEIGHTS = ["*.bin", "*.pt", "*.pth", "*.gguf", "*.onnx", "*.onnx_data", "*.h5", "*.msgpack"]


class Entry(NamedTuple):
    file: Path
    shape: list[int]
    dtype: str  # As safetensors names it.


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def _download(model: str) -> str:
    try:
        return snapshot_download(model, ignore_patterns=_OTHER_WEIGHTS)
    except Exception as error:  # The hub's errors have no common class.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"Cannot download {model} ({cause}); mend that and run this again, or give a folder."
        ) from error


class Shards:
    def __init__(self, model: str) -> None:
        if Path(model).is_file():
            raise ValueError(f"{model} is a file; give the checkpoint's folder.")
        self.folder = Path(model if Path(model).is_dir() else _download(model)).resolve()
        listed = self._listed()
        self.files = sorted(set(listed.values()) or self.folder.glob("*.safetensors"))
        if not self.files:
            raise ValueError(f"{model} has no safetensors files; save it in that format.")
        self.tensors: dict[str, Entry] = {}
        for file in self.files:
            self._add(file)
        if lost := listed.keys() - self.tensors.keys():
            raise ValueError(f"{listed[min(lost)]} lacks {min(lost)}, which the index lists; download both again.")

    def _listed(self) -> dict[str, Path]:
        if not (index := self.folder / INDEX).exists():
            return {}
        try:
            names = msgspec.json.decode(index.read_text(encoding="utf-8-sig"), type=_Index).weight_map
        except ValueError as error:
            raise ValueError(f"{index} is not an index of shards ({error}); download it again.") from None
        for name in set(names.values()):
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise ValueError(f"{index} names a shard outside its folder, {name!r}; do not trust this checkpoint.")
        return {tensor: self.folder / name for tensor, name in names.items()}

    def _add(self, file: Path) -> None:
        try:
            with safe_open(file, "pt") as shard:
                for name in shard.offset_keys():
                    if name in self.tensors:
                        raise ValueError(f"{name} is in both {self.tensors[name].file} and {file}; remove the stray.")
                    self.tensors[name] = Entry(file, (part := shard.get_slice(name)).get_shape(), part.get_dtype())
        except (OSError, SafetensorError) as error:
            raise ValueError(f"The shard {file} is missing or cut short ({error}); download it again.") from None

    def read(self, name: str) -> torch.Tensor:
        with safe_open(self.tensors[name].file, "pt") as shard:
            return shard.get_tensor(name)

    def companions(self) -> list[Path]:
        """The tokenizer, templates, remote code and whatever else holds no weights, relative to the folder."""
        replaced = [*_OTHER_WEIGHTS, "*.safetensors", "*.index.json", "config.json", ".*", "*/.*", "*__pycache__/*"]
        paths = (path.relative_to(self.folder) for path in self.folder.rglob("*") if path.is_file())
        return sorted(path for path in paths if not any(fnmatch(str(path), pattern) for pattern in replaced))
