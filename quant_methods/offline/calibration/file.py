"""The calibration file. Users store it, so every version that a release has written must stay readable."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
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
IN_CHECKPOINT = "snug/calibration.safetensors"  # It is in a folder, or loaders would take it for weights.


class LayerCalibration(NamedTuple):
    """For each key head, keys become (key - key_mean) @ key_matrix and queries query @ query_matrix.

    The matrices are each other's inverse transpose, so all of a query's scores move by one amount, which softmax drops.
    MLA has only the scales.
    """

    scales: torch.Tensor  # [3]: of queries, keys and values
    key_mean: torch.Tensor | None = None  # [key heads, head size]
    key_matrix: torch.Tensor | None = None  # [key heads, head size, head size]
    query_matrix: torch.Tensor | None = None  # [key heads, head size, head size]


class _Header(msgspec.Struct, omit_defaults=True):
    version: int
    model: str = ""  # Only error messages use it.
    fingerprint: str = ""
    weights_digest: str = ""


class Calibration(NamedTuple):
    """What a calibration file holds: the model that it was made for, and the numbers of each layer that has a cache."""

    model: str
    fingerprint: str
    layers: dict[int, LayerCalibration]
    weights_digest: str = ""

    @property
    def weights(self) -> Identity:
        """The identity of the weights that it was made for."""
        return Identity(self.fingerprint, self.weights_digest)

    def _tensors(self) -> dict[str, torch.Tensor]:
        tensors = {}
        for index, layer in self.layers.items():
            for field, tensor in layer._asdict().items():
                if tensor is not None:
                    tensors[f"layers.{index}.{field}"] = tensor.to("cpu", torch.float32).contiguous()
        return tensors

    def digest(self) -> str:
        """A hash of the numbers, without the header."""
        hasher = hashlib.sha256()
        for name, tensor in sorted(self._tensors().items()):
            hasher.update(name.encode())
            hasher.update(tensor.numpy().tobytes())
        return hasher.hexdigest()[:32]

    def to_bytes(self) -> bytes:
        header = _Header(VERSION, self.model, self.fingerprint, self.weights_digest)
        # The whole header is under one key, because safetensors orders several keys at random.
        metadata = {NAME: msgspec.json.encode(header).decode()}
        return save(self._tensors(), metadata)

    def write(self, path: Path) -> None:
        path.write_bytes(self.to_bytes())


def _checked_layer(fields: dict[str, torch.Tensor]) -> LayerCalibration:
    layer = LayerCalibration(**fields)
    has_scales = layer.scales.shape == (3,) and layer.scales.min() > 0
    if not has_scales or not all(tensor.isfinite().all() for tensor in fields.values()):
        raise ValueError("a scale is not positive, or a number is not finite")
    if fields.keys() == {"scales"}:
        return layer
    if layer.key_mean is None or layer.key_matrix is None or layer.query_matrix is None or layer.key_mean.ndim != 2:
        raise ValueError("a layer is incomplete")
    num_heads, head_size = layer.key_mean.shape
    if not layer.key_matrix.shape == layer.query_matrix.shape == (num_heads, head_size, head_size):
        raise ValueError("a layer's shapes disagree")
    if (layer.key_matrix @ layer.query_matrix.mT - torch.eye(head_size)).abs().max() > 1e-3:
        raise ValueError("a layer's matrices do not undo each other")
    return layer


def _read_header(file: safe_open) -> _Header:
    metadata = file.metadata() or {}
    if NAME not in metadata:
        raise ValueError("it is some other safetensors file")
    return msgspec.json.decode(metadata[NAME], type=_Header)


def layers_of(tensors: Mapping[str, torch.Tensor]) -> dict[int, LayerCalibration]:
    """From the tensors of a calibration file. Raises ValueError or TypeError if they are not a sound one's."""
    fields_by_layer: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        _, index, field = name.split(".")
        fields_by_layer[int(index)][field] = tensor
    return {index: _checked_layer(fields) for index, fields in fields_by_layer.items()}


def read_calibration(path: str | Path) -> Calibration:
    try:
        # This gives the system's own reason. safetensors says that any file it cannot open does not exist.
        Path(path).open("rb").close()
        with safe_open(path, "pt") as file:
            header = _read_header(file)
            if header.version == VERSION:
                layers = layers_of({name: file.get_tensor(name).clone() for name in file.offset_keys()})
                return Calibration(header.model, header.fingerprint, layers, header.weights_digest)
    except PermissionError as error:
        raise ValueError(f"Cannot read the calibration {path} ({error.strerror}); let this user read it.") from None
    except RecursionError:
        raise ValueError(f"Cannot read the calibration {path}: in its header, {TOO_DEEP}.") from None
    except (OSError, SafetensorError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot read the calibration {path} ({error}); make one with snug calibrate.") from None
    raise ValueError(f"The calibration {path} has version {header.version}, and this snug reads {VERSION}; upgrade it.")
