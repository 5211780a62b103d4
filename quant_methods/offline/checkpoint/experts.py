"""Where a checkpoint keeps each matrix of each routed expert.

A *tensor* is what a shard stores, such as "model.layers.0.mlp.experts.3.up_proj.weight". A *module* is one matrix of
one expert, such as "model.layers.0.mlp.experts.3.up_proj". A *stack* is a tensor that holds a layer's experts together.
Its modules get names of their own, since compressed-tensors knows only single matrices.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from quant_methods.offline.checkpoint.shards import TensorInfo

# A compressed checkpoint's config.json has this pattern as its target.
EXPERT_MODULE = r".*\.experts\.\d+\.(gate_proj|up_proj|down_proj|w1|w2|w3)"

_SINGLE = re.compile(rf"(?P<module>{EXPERT_MODULE})\.weight(_packed)?")
_STACKS = (
    re.compile(r"(?P<stem>.*)\.experts\.(?P<stack>gate_up_proj|up_proj|down_proj)(_blocks)?"),
    re.compile(r"(?P<stem>.*\.block_sparse_moe)\.(?P<stack>input_linear|output_linear)\.weight"),  # Granite's.
)
MATRICES_OF_STACK = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
    "input_linear": ("gate_proj", "up_proj"),
    "output_linear": ("down_proj",),
}
# The matrices that take an expert's input, and then its down matrix, in each way that they are named.
_NAMINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"), ("up_proj", "down_proj"))


class ExpertModules(NamedTuple):
    gate_up: tuple[str, ...]  # The gate and the up matrix, or the up matrix alone.
    down: str


class Place(NamedTuple):
    """Of a module."""

    tensor: str
    expert: int | None = None  # Its index in a stack. The expert's matrices lie one below the other there.
    part: int = 0
    num_parts: int = 1
    is_transposed: bool = False


def _is_transposed(tensors: Mapping[str, TensorInfo], stem: str) -> bool:
    """gpt-oss and Llama 4 store [experts, columns, rows]. No sizes fit both this and the usual order."""
    gate_up = tensors.get(f"{stem}.experts.gate_up_proj")
    down = tensors.get(f"{stem}.experts.down_proj")
    if gate_up is None or down is None or len(down.shape) != 3:
        return False
    _, intermediate_size, hidden_size = down.shape
    return gate_up.shape[1:] == [hidden_size, 2 * intermediate_size]


def places_in(tensors: Mapping[str, TensorInfo]) -> dict[str, Place]:
    """By module."""
    places = {}
    for name, info in tensors.items():
        if single := _SINGLE.fullmatch(name):
            places[single["module"]] = Place(name)
            continue
        stack = next(filter(None, (pattern.fullmatch(name) for pattern in _STACKS)), None)
        if stack is None or len(info.shape) < 3:
            continue
        matrices = MATRICES_OF_STACK[stack["stack"]]
        is_transposed = _is_transposed(tensors, stack["stem"])
        for expert in range(info.shape[0]):
            for part, matrix in enumerate(matrices):
                place = Place(name, expert, part, len(matrices), is_transposed)
                places[f"{stack['stem']}.experts.{expert}.{matrix}"] = place
    return places


def modules_by_tensor(places: Mapping[str, Place]) -> dict[str, list[str]]:
    modules = defaultdict(list)
    for module, place in places.items():
        modules[place.tensor].append(module)
    return dict(modules)


def experts_under(places: Mapping[str, Place], prefix: str) -> list[ExpertModules]:
    """For a prefix such as "model.layers.0.". It is empty unless every expert there has the same, known, matrices."""
    modules = {module for module in places if module.startswith(prefix)}
    stem = min(modules, default="").rsplit(".", 2)[0]
    for *gate_up, down in _NAMINGS:
        experts = []
        for expert in range(len(modules) // (len(gate_up) + 1)):
            own_gate_up = tuple(f"{stem}.{expert}.{matrix}" for matrix in gate_up)
            experts.append(ExpertModules(own_gate_up, f"{stem}.{expert}.{down}"))
        if {module for expert in experts for module in (*expert.gate_up, expert.down)} == modules:
            return experts
    return []
