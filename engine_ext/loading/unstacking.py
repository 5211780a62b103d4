"""Gets gpt-oss's BF16 experts to their weight loaders.

Its `load_weights` copies a stack of experts straight into the parameter, which is lost if that waits on the meta device
to be rounded. It takes single experts through the loader.
"""

import re
from collections.abc import Iterable, Iterator

import torch

from quant_methods.experts.int4 import Int4Experts

_STACK = re.compile(r"(?P<stem>.*\.mlp\.experts)\.(?P<part>(gate_up|down)_proj(_bias)?)")

NamedTensors = Iterable[tuple[str, torch.Tensor]]


def needs_single_experts(model: torch.nn.Module) -> bool:
    layers = [layer for layer in model.modules() if type(layer).__name__ == "GptOssRoutedExperts"]
    return any(isinstance(layer.quant_method, Int4Experts) for layer in layers)


def unstacked(tensors: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in tensors:
        stack = _STACK.fullmatch(name)
        if stack is None:
            yield name, tensor
            continue
        for expert, own in enumerate(tensor):
            yield f"{stack['stem']}.{expert}.{stack['part']}", own
