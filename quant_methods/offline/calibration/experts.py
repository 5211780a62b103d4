"""Routed experts that are read from the checkpoint one at a time."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from quant_methods.offline.checkpoint.weights import Weights

# The chunks are small on a CPU, which would spend more on fresh memory than on the products.
_CHUNK_TOKENS = {"cpu": 2048, "cuda": 1 << 16}

_MATRICES = ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"})  # As transformers stacks them.
_BIASES = {"gate_up_proj_bias", "down_proj_bias"}


class TokenChunk(NamedTuple):
    """Some of the tokens that one expert gets."""

    indices: torch.Tensor  # [tokens]: rows of the layer's input
    router_weights: torch.Tensor  # [tokens], float32


def in_chunks(indices: torch.Tensor, router_weights: torch.Tensor) -> list[TokenChunk]:
    size = _CHUNK_TOKENS[indices.device.type]
    return list(map(TokenChunk, indices.split(size), router_weights.float().split(size)))


def tokens_routed_to(expert: int, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> list[TokenChunk]:
    """`topk_ids` and `topk_weights` are the router's choices, as [tokens, experts for each token]."""
    indices, choices = torch.where(topk_ids == expert)
    return in_chunks(indices, topk_weights[indices, choices])


class StreamedExperts(torch.nn.Module):
    """Stands in for `stock`, a layer's routed experts in transformers' model, and reads each when its turn comes.

    It takes the activation from `stock`, and the biases too, which load with the layer.
    """

    def __init__(self, weights: Weights, layer_prefix: str, stock: Any) -> None:
        super().__init__()
        self.weights = weights
        self.experts = weights.experts_of(layer_prefix)
        self.activate = partial(_activate, stock)
        self.gate_up_proj_bias = getattr(stock, "gate_up_proj_bias", None)
        self.down_proj_bias = getattr(stock, "down_proj_bias", None)

    def read_matrix(self, module: str) -> torch.Tensor:
        return self.weights.expert_matrix(module)

    def intermediate(
        self, inputs: torch.Tensor, expert: int, gate_up: torch.Tensor, indices: torch.Tensor
    ) -> torch.Tensor:
        """The input of an expert's down matrix, for the tokens at `indices`."""
        return self.activate(_linear(inputs.index_select(0, indices), gate_up, self.gate_up_proj_bias, expert))

    def forward(self, inputs: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        """`inputs` and the result are [tokens, hidden size]."""
        total = torch.zeros_like(inputs, dtype=torch.float32)
        for expert, modules in enumerate(self.experts):
            gate_up = torch.cat([self.read_matrix(module) for module in modules.gate_up])
            down = self.read_matrix(modules.down)
            for chunk in tokens_routed_to(expert, topk_ids, topk_weights):
                intermediate = self.intermediate(inputs, expert, gate_up, chunk.indices)
                outputs = _linear(intermediate, down, self.down_proj_bias, expert)
                total.index_add_(0, chunk.indices, outputs.float().mul_(chunk.router_weights[:, None]))
        return total.to(inputs.dtype)


def _linear(inputs: torch.Tensor, matrix: torch.Tensor, biases: torch.Tensor | None, expert: int) -> torch.Tensor:
    return torch.nn.functional.linear(inputs, matrix.to(inputs.dtype), None if biases is None else biases[expert])


def _activate(stock: Any, gate_up: torch.Tensor) -> torch.Tensor:
    if not hasattr(stock, "gate_up_proj"):
        return stock.act_fn(gate_up)
    if hasattr(stock, "_apply_gate"):  # It knows any clamp, and whether the rows are interleaved.
        return stock._apply_gate(gate_up)
    gate, up = gate_up.chunk(2, -1)
    return stock.act_fn(gate) * up


def _route_on_the_input(block: Any, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Llama 4's block, whose own `forward` copies every token for every expert. Each token chooses one."""
    inputs = hidden_states.flatten(0, -2)
    scores, logits = block.router(inputs)
    router_weights, expert_ids = scores.max(-1, keepdim=True)
    routed = block.experts(inputs * router_weights, expert_ids, torch.ones_like(router_weights))
    return block.shared_expert(inputs) + routed, logits


# Makes the stand-in for one layer's routed experts. It takes the arguments of `StreamedExperts`.
ExpertsFactory = Callable[[Weights, str, Any], StreamedExperts]


def stand_in_for(layer: torch.nn.Module, weights: Weights, layer_prefix: str, make_experts: ExpertsFactory) -> None:
    """Replaces the layer's routed experts, if it has some of a kind that `StreamedExperts` knows."""
    blocks: list[Any] = [module for module in layer.modules() if "experts" in dict(module.named_children())]
    if len(blocks) != 1 or not weights.experts_of(layer_prefix):
        return
    (block,) = blocks
    if block.experts.state_dict().keys() - _BIASES not in _MATRICES:
        return
    if len(inspect.signature(block.experts.forward).parameters) == 3:  # The inputs, and the router's two results.
        block.experts = make_experts(weights, layer_prefix, block.experts)
    elif type(block).__name__ == "Llama4TextMoe" and block.top_k == 1:
        block.experts = make_experts(weights, layer_prefix, block.experts)
        block.forward = partial(_route_on_the_input, block)
