"""A checkpoint's files. They are only read, and all are checked before anything is written."""

from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import IncompleteSnapshotError
from safetensors import SafetensorError, safe_open

from quant_methods.offline.nesting import TOO_DEEP

INDEX = "model.safetensors.index.json"
_OTHER_WEIGHTS = ["*.bin", "*.pt", "*.pth", "*.gguf", "*.onnx", "*.onnx_data", "*.h5", "*.msgpack"]
_LFS_POINTER = b"version https://git-lfs"


class Entry(NamedTuple):
    file: Path
    shape: list[int]
    dtype: str  # As safetensors names it.


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def shards_in(folder: Path) -> list[Path]:
    """Like vLLM, it leaves out hidden files, such as the ._model.safetensors that macOS puts beside a copy."""
    return sorted(folder.glob("[!.]*.safetensors"))


def read_start(file: Path) -> bytes:
    """Gives the system's own reason for a failure. safetensors says that any file it cannot open does not exist."""
    try:
        with file.open("rb") as opened:
            return opened.read(len(_LFS_POINTER))
    except FileNotFoundError:
        raise ValueError(f"{file} is missing; download it.") from None
    except OSError as error:
        raise _unreadable(file, error) from None


def _unreadable(path: Path, error: OSError) -> ValueError:
    fix = "give this user the right to read it" if isinstance(error, PermissionError) else "mend that"
    return ValueError(f"Cannot read {path} ({error.strerror}); {fix}.")


def _download(model: str, revision: str | None) -> str:
    try:
        return snapshot_download(model, revision=revision, ignore_patterns=_OTHER_WEIGHTS)
    except IncompleteSnapshotError as error:
        # The hub is out of reach, and vLLM caches only what it needs. Whatever snug needs is checked as in any folder.
        return error.snapshot_path
    except Exception as error:  # The hub's errors have no common class.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"Cannot download {model} ({cause}); mend that and run this again, or give a folder."
        ) from error


class Shards:
    def __init__(self, model: str, revision: str | None = None) -> None:
        if Path(model).is_file():
            raise ValueError(f"{model} is a file; give the checkpoint's folder.")
        self.folder = Path(model if Path(model).is_dir() else _download(model, revision)).resolve()
        listed = self._listed()
        self.files = sorted(set(listed.values()) or shards_in(self.folder))
        if not self.files:
            fix = "save it in that format" if Path(model).is_dir() else "download them, if the repository has any"
            raise ValueError(f"{self.folder} has no safetensors files; {fix}.")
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
        except OSError as error:
            raise _unreadable(index, error) from None
        except RecursionError:
            raise ValueError(f"{index} is not an index of shards: {TOO_DEEP}; replace it.") from None
        except ValueError as error:
            raise ValueError(f"{index} is not an index of shards ({error}); download it again.") from None
        for name in set(names.values()):
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise ValueError(f"{index} names a shard outside its folder, {name!r}; do not trust this checkpoint.")
        return {tensor: self.folder / name for tensor, name in names.items()}

    def _add(self, file: Path) -> None:
        if read_start(file) == _LFS_POINTER:
            raise ValueError(f"The shard {file} is only a Git LFS pointer; run git lfs pull.")
        try:
            with safe_open(file, "pt") as shard:
                for name in shard.offset_keys():
                    if name in self.tensors:
                        raise ValueError(f"{name} is in both {self.tensors[name].file} and {file}; remove the stray.")
                    self.tensors[name] = Entry(file, (part := shard.get_slice(name)).get_shape(), part.get_dtype())
        except OSError as error:
            raise ValueError(f"Cannot map the shard {file} into memory ({error}); mend that.") from None
        except SafetensorError as error:
            raise ValueError(f"The shard {file} is cut short or damaged ({error}); download it again.") from None

    def read(self, name: str) -> torch.Tensor:
        with safe_open(self.tensors[name].file, "pt") as shard:
            return shard.get_tensor(name)

    def companions(self) -> list[Path]:
        """The tokenizer, templates, remote code and whatever else holds no weights, relative to the folder."""
        replaced = [*_OTHER_WEIGHTS, "*.safetensors", "*.index.json", "config.json", ".*", "*/.*", "*__pycache__/*"]
        paths = (path.relative_to(self.folder) for path in self.folder.rglob("*") if path.is_file())
        return sorted(path for path in paths if not any(fnmatch(str(path), pattern) for pattern in replaced))
