"""The CPU's counterpart of CUDA graphs: a small batch's decode step is recorded once, and replayed from then on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context

from attention_backends.gqa import GqaMetadata
from engine_ext.cpu import elementwise
from engine_ext.cpu.recording import Recording
from quant_methods.options import Options

_MAX_BATCH_SIZE = 16  # A graph keeps every layer's activations, and Python is a small part of a larger step.

_Layout = tuple[int, torch.Size, tuple[int, ...]]  # A tensor's address, shape and strides.


class _Graph(NamedTuple):
    input_layouts: list[_Layout]  # A replay reads the memory that was recorded, so the inputs must lie there.
    recording: Recording
    output: torch.Tensor  # Each replay overwrites it.


def can_replay(config: VllmConfig, options: Options) -> bool:
    """Adapters, other ranks and any connector but a pool's need Python to run in each layer."""
    if config.model_config.enforce_eager or config.lora_config is not None:
        return False
    if config.parallel_config.world_size_across_dp > 1:
        return False
    return config.kv_transfer_config is None or options.role != "both"


class DecodeGraphs:
    """Stands in for a model's `forward`."""

    def __init__(self, forward: Callable[..., torch.Tensor], dtype: torch.dtype) -> None:
        self.forward = forward
        self.dtype = dtype
        elementwise.warm_up(dtype)
        self.recorded: dict[int, _Graph | None] = {}  # By batch size. None marks a step that cannot be replayed.

    def __call__(self, **inputs: Any) -> torch.Tensor:
        batch_size = inputs["positions"].shape[-1]
        if batch_size > _MAX_BATCH_SIZE:
            return self.forward(**inputs)
        tensors = _tensors_of_decode_step(inputs)
        if tensors is None:
            return self.forward(**inputs)

        layouts = [(tensor.data_ptr(), tensor.shape, tensor.stride()) for tensor in tensors]
        if batch_size not in self.recorded:
            return self._record(batch_size, layouts, inputs)
        graph = self.recorded[batch_size]
        if graph is None or graph.input_layouts != layouts:
            return self.forward(**inputs)
        graph.recording.replay()
        return graph.output.clone()

    def _record(self, batch_size: int, layouts: list[_Layout], inputs: dict[str, Any]) -> torch.Tensor:
        recording = Recording(self.dtype)
        with recording.capture():
            output = self.forward(**inputs)
        self.recorded[batch_size] = _Graph(layouts, recording, output) if recording.is_complete else None
        return output.clone()


def _tensors_of_decode_step(inputs: dict[str, Any]) -> list[torch.Tensor] | None:
    """Every tensor whose contents change from one step to the next. None if this is not a step of plain GQA decode."""
    context = get_forward_context()
    tensors = [value for value in inputs.values() if value is not None]
    if not isinstance(context.attn_metadata, dict) or not all(map(torch.is_tensor, tensors)):
        return None

    # The layers of a cache group share one object.
    distinct_metadata = {id(metadata): metadata for metadata in context.attn_metadata.values()}
    for metadata in distinct_metadata.values():
        if type(metadata) is not GqaMetadata or metadata.max_query_len != 1:
            return None
        tensors.extend(metadata.batch)
        tensors.append(metadata.slot_mapping)
    if context.is_padding is not None:
        tensors.append(context.is_padding)
    return tensors
