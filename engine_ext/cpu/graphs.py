"""What CUDA graphs are to a GPU: a small batch's decode step is recorded once, and replayed from then on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context

from attention_backends.gqa import GqaMetadata
from engine_ext.cpu.recording import Recording
from quant_methods.options import read_options

_LARGEST_BATCH = 16  # A graph keeps every layer's activations, and Python is a small part of a larger step.


def can_replay(config: VllmConfig) -> bool:
    """Adapters, other ranks and most connectors need Python to run in each layer."""
    has_connector = config.kv_transfer_config is not None and read_options(config.additional_config).role == "both"
    is_alone = config.parallel_config.world_size_across_dp == 1
    return is_alone and not (config.model_config.enforce_eager or config.lora_config or has_connector)


class _Graph(NamedTuple):
    places: list[Any]
    recording: Recording
    output: torch.Tensor


def _step_tensors(inputs: dict[str, Any]) -> list[torch.Tensor] | None:
    """All that changes from one step to the next, or None if this is no step of plain decode."""
    context, tensors = get_forward_context(), [value for value in inputs.values() if value is not None]
    if not isinstance(context.attn_metadata, dict) or not all(map(torch.is_tensor, tensors)):
        return None
    for metadata in {id(metadata): metadata for metadata in context.attn_metadata.values()}.values():
        if type(metadata) is not GqaMetadata or metadata.max_query_len != 1:
            return None
        tensors += (*metadata.batch, metadata.slot_mapping)
    return tensors if context.is_padding is None else [*tensors, context.is_padding]


class DecodeGraphs:
    """Stands in for a model's `forward`."""

    def __init__(self, forward: Callable[..., torch.Tensor]) -> None:
        self.forward = forward
        self.recorded: dict[int, _Graph | None] = {}

    def __call__(self, **inputs: Any) -> torch.Tensor:
        if (size := inputs["positions"].shape[-1]) > _LARGEST_BATCH or (tensors := _step_tensors(inputs)) is None:
            return self.forward(**inputs)
        places = [(tensor.data_ptr(), tensor.shape, tensor.stride()) for tensor in tensors]
        if size not in self.recorded:
            with (recording := Recording()).taken():
                output = self.forward(**inputs)
            self.recorded[size] = _Graph(places, recording, output) if recording.complete else None
        elif (graph := self.recorded[size]) is not None and graph.places == places:
            graph.recording.replay()
            output = graph.output
        else:
            return self.forward(**inputs)
        return output.clone()
