"""The file of `--reference`: an evaluation's inputs, and the reference's outputs. It depends on no machine."""

from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from engine_ext.cli.eval.inputs import Inputs, Outputs
from engine_ext.cli.eval.measures import Predictions
from engine_ext.cli.files import write_whole

VERSION = 1
_HEADER_KEY = "snug_reference"


class Reference(NamedTuple):
    weights_digest: str
    inputs: Inputs
    outputs: Outputs


class _AnyHeader(msgspec.Struct):
    version: int


class _Header(_AnyHeader):
    weights_digest: str
    inputs: Inputs
    recalled: list[bool]
    tool_replies: list[list[int]]


def write_reference(path: Path, reference: Reference) -> None:
    outputs = reference.outputs
    header = _Header(VERSION, reference.weights_digest, reference.inputs, outputs.recalled, outputs.tool_replies)
    tensors = {
        "tokens": np.concatenate([sample.tokens for sample in outputs.predictions]).astype(np.int32),
        "logprobs": np.concatenate([sample.logprobs for sample in outputs.predictions]).astype(np.float32),
    }
    write_whole(path, "--reference", save(tensors, {_HEADER_KEY: msgspec.json.encode(header).decode()}))


def read_reference(path: Path) -> Reference:
    try:
        path.open("rb").close()  # This gives the system's own reason, which safetensors would not.
        with safe_open(path, "np") as file:
            header = _read_header(file.metadata() or {})
            predictions = _by_sample(file.get_tensor("tokens"), file.get_tensor("logprobs"), header.inputs)
    except (OSError, RecursionError, SafetensorError, ValueError) as error:
        raise ValueError(
            f"Cannot read the reference {path} ({error}); give a file that snug eval wrote, or a new path."
        ) from None
    return Reference(header.weights_digest, header.inputs, Outputs(predictions, header.recalled, header.tool_replies))


def _read_header(metadata: dict[str, str]) -> _Header:
    if _HEADER_KEY not in metadata:
        raise ValueError("it is some other safetensors file")
    version = msgspec.json.decode(metadata[_HEADER_KEY], type=_AnyHeader).version
    if version != VERSION:
        raise ValueError(f"it has version {version}, and this snug reads {VERSION}")
    header = msgspec.json.decode(metadata[_HEADER_KEY], type=_Header)
    inputs = header.inputs
    num_facts = len(inputs.recall.codes) if inputs.recall else 0
    if len(header.recalled) != num_facts or len(header.tool_replies) != len(inputs.tool_prompts):
        raise ValueError("its answers are not those of its prompts")
    return header


def _by_sample(tokens: np.ndarray, logprobs: np.ndarray, inputs: Inputs) -> list[Predictions]:
    ends = np.cumsum([len(sample) - 1 for sample in inputs.samples])
    if tokens.ndim != 2 or tokens.shape != logprobs.shape or ends[-1:].tolist() != [len(tokens)]:
        raise ValueError("its predictions are not those of its samples")
    return list(map(Predictions, np.split(tokens, ends[:-1]), np.split(logprobs, ends[:-1])))
