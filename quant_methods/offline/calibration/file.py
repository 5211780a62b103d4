"""The calibration file. Users store it, so every version that a release has written must stay readable."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from quant_methods.offline.checkpoint.identity import Identity
from quant_methods.offline.nesting import TOO_DEEP
from quant_methods.options import NAME

VERSION = 1
IN_CHECKPOINT = "snug/calibration.safetensors"  # In a folder, or loaders would take it for weights.


class LayerCalibration(NamedTuple):
    """For each key head, keys become (key - key_mean) @ key_matrix and queries query @ query_matrix.

    The matrices are each other's inverse transpose, so all of a query's scores move by one amount, which softmax drops.
    MLA has only the scales.
    """

    scales: torch.Tensor  # [3]: of queries, keys and values
    key_mean: torch.Tensor | None = None  # [key heads, head size]
    key_matrix: torch.Tensor | None = None  # [key heads, head size, head size]
    query_matrix: torch.Tensor | None = None


class _Header(msgspec.Struct, omit_defaults=True):
    version: int
    model: str = ""  # For messages only.
    fingerprint: str = ""
    weights_digest: str = ""


class Calibration(NamedTuple):
    model: str
    fingerprint: str
    layers: dict[int, LayerCalibration]
    weights_digest: str = ""

    @property
    def weights(self) -> Identity:
        """Those that it was made for."""
        return Identity(self.fingerprint, self.weights_digest)

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {
            f"layers.{index}.{name}": tensor.to("cpu", torch.float32).contiguous()
            for index, layer in self.layers.items()
            for name, tensor in layer._asdict().items()
            if tensor is not None
        }

    def digest(self) -> str:
        """Of the numbers alone."""
        parts = (name.encode() + tensor.numpy().tobytes() for name, tensor in sorted(self._tensors().items()))
        return hashlib.sha256(b"".join(parts)).hexdigest()[:32]

    def write(self, path: Path) -> None:
        header = msgspec.json.encode(_Header(VERSION, self.model, self.fingerprint, self.weights_digest)).decode()
        path.write_bytes(save(self._tensors(), {NAME: header}))  # One key: safetensors orders several at random.


def _checked(parts: dict[str, torch.Tensor]) -> LayerCalibration:
    layer = scales, mean, keys, queries = LayerCalibration(**parts)
    if scales.shape != (3,) or scales.min() <= 0 or not all(part.isfinite().all() for part in parts.values()):
        raise ValueError("a scale is not positive, or a number is not finite")
    if len(parts) > 1:
        if mean is None or keys is None or queries is None or mean.ndim != 2:
            raise ValueError("a layer is incomplete")
        if not keys.shape == queries.shape == (*mean.shape, mean.shape[1]):
            raise ValueError("a layer's shapes disagree")
        if (keys @ queries.mT - torch.eye(mean.shape[1])).abs().max() > 1e-3:
            raise ValueError("a layer's matrices do not undo each other")
    return layer


def read_calibration(path: str | Path) -> Calibration:
    layers: dict[int, dict[str, torch.Tensor]] = {}
    try:
        Path(path).open("rb").close()  # safetensors says that any file it cannot open does not exist.
        with safe_open(path, "pt") as file:
            if NAME not in (metadata := file.metadata() or {}):
                raise ValueError("it is some other safetensors file")
            header = msgspec.json.decode(metadata[NAME], type=_Header)
            if header.version == VERSION:
                for name in file.offset_keys():
                    _, index, part = name.split(".")
                    layers.setdefault(int(index), {})[part] = file.get_tensor(name).clone()
                checked = {index: _checked(parts) for index, parts in layers.items()}
                return Calibration(header.model, header.fingerprint, checked, header.weights_digest)
    except PermissionError as error:
        raise ValueError(f"Cannot read the calibration {path} ({error.strerror}); let this user read it.") from None
    except RecursionError:
        raise ValueError(f"Cannot read the calibration {path}: in its header, {TOO_DEEP}.") from None
    except (OSError, SafetensorError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot read the calibration {path} ({error}); make one with snug calibrate.") from None
    raise ValueError(f"The calibration {path} has version {header.version}, and this snug reads {VERSION}; upgrade it.")
