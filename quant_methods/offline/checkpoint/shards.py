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
_WEIGHTS_AND_CONFIG = [*_OTHER_WEIGHTS, "*.safetensors", "*.index.json", "config.json"]
_CLUTTER = [".*", "*/.*", "*__pycache__/*"]
_LFS_POINTER = b"version https://git-lfs"


class TensorInfo(NamedTuple):
    """What a shard's header says of a tensor."""

    file: Path
    shape: list[int]
    dtype: str  # This is safetensors' name for it, such as "BF16".

    @property
    def is_fp8(self) -> bool:
        return self.dtype.startswith("F8")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def shards_in(folder: Path) -> list[Path]:
    """Like vLLM, it leaves out hidden files, such as the ._model.safetensors that macOS puts beside a copy."""
    return sorted(folder.glob("[!.]*.safetensors"))


def read_start(file: Path) -> bytes:
    """Reads a file's first bytes, or gives the system's own reason why it cannot.

    safetensors would say that any file it cannot open does not exist.
    """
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
        first_line, _, _ = str(error).strip().partition("\n")
        raise ValueError(
            f"Cannot download {model} ({first_line}); mend that and run this again, or give a folder."
        ) from error


class Shards:
    """A checkpoint's safetensors files, and the header of every tensor in them. A hub name is downloaded first."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        if Path(model).is_file():
            raise ValueError(f"{model} is a file; give the checkpoint's folder.")
        is_local = Path(model).is_dir()
        folder = model if is_local else _download(model, revision)
        self.folder = Path(folder).resolve()

        indexed_files = self._read_index()
        self.files = sorted(set(indexed_files.values())) or shards_in(self.folder)
        if not self.files:
            fix = "save it in that format" if is_local else "download them, if the repository has any"
            raise ValueError(f"{self.folder} has no safetensors files; {fix}.")

        self.tensors: dict[str, TensorInfo] = {}
        for file in self.files:
            self._read_header(file)
        missing = indexed_files.keys() - self.tensors.keys()
        if missing:
            name = min(missing)
            raise ValueError(f"{indexed_files[name]} lacks {name}, which the index lists; download both again.")

    def _read_index(self) -> dict[str, Path]:
        """The file of each tensor. It is empty if the checkpoint has no index."""
        index = self.folder / INDEX
        if not index.exists():
            return {}
        try:
            weight_map = msgspec.json.decode(index.read_text(encoding="utf-8-sig"), type=_Index).weight_map
        except OSError as error:
            raise _unreadable(index, error) from None
        except RecursionError:
            raise ValueError(f"{index} is not an index of shards: {TOO_DEEP}; replace it.") from None
        except ValueError as error:
            raise ValueError(f"{index} is not an index of shards ({error}); download it again.") from None
        for file in set(weight_map.values()):
            if Path(file).is_absolute() or ".." in Path(file).parts:
                raise ValueError(f"{index} names a shard outside its folder, {file!r}; do not trust this checkpoint.")
        return {name: self.folder / file for name, file in weight_map.items()}

    def _read_header(self, file: Path) -> None:
        if read_start(file) == _LFS_POINTER:
            raise ValueError(f"The shard {file} is only a Git LFS pointer; run git lfs pull.")
        try:
            with safe_open(file, "pt") as shard:
                for name in shard.offset_keys():
                    if name in self.tensors:
                        raise ValueError(f"{name} is in both {self.tensors[name].file} and {file}; remove the stray.")
                    lazy_tensor = shard.get_slice(name)
                    self.tensors[name] = TensorInfo(file, lazy_tensor.get_shape(), lazy_tensor.get_dtype())
        except OSError as error:
            raise ValueError(f"Cannot map the shard {file} into memory ({error}); mend that.") from None
        except SafetensorError as error:
            raise ValueError(f"The shard {file} is cut short or damaged ({error}); download it again.") from None

    def read(self, name: str) -> torch.Tensor:
        with safe_open(self.tensors[name].file, "pt") as shard:
            return shard.get_tensor(name)

    def companions(self) -> list[Path]:
        """The tokenizer, templates, remote code and whatever else holds no weights, relative to the folder."""
        companions = []
        for path in self.folder.rglob("*"):
            relative = path.relative_to(self.folder)
            is_left_out = any(fnmatch(str(relative), pattern) for pattern in _WEIGHTS_AND_CONFIG + _CLUTTER)
            if path.is_file() and not is_left_out:
                companions.append(relative)
        return sorted(companions)
