"""Routed experts that are read from the checkpoint one at a time."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from quant_methods.offline.checkpoint.weights import Weights

# The chunks are small on a CPU, which would spend more on fresh memory than on the products.
_CHUNK_TOKENS = {"cpu": 2048, "cuda": 1 << 16}

Activation = Callable[[torch.Tensor], torch.Tensor]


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
    """Stands in for a layer's routed experts in transformers' model, and reads each expert when its turn comes."""

    def __init__(self, weights: Weights, layer_prefix: str, activation: Activation) -> None:
        super().__init__()
        self.weights = weights
        self.experts = weights.experts_of(layer_prefix)
        self.activation = activation

    def read_matrix(self, module: str) -> torch.Tensor:
        return self.weights.expert_matrix(module)

    def intermediate(
        self, inputs: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, indices: torch.Tensor
    ) -> torch.Tensor:
        """The input of an expert's down matrix, for the tokens at `indices`."""
        rows = inputs.index_select(0, indices)
        return self.activation(rows @ gate.T.to(rows.dtype)) * (rows @ up.T.to(rows.dtype))

    def forward(self, inputs: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        """`inputs` and the result are [tokens, hidden size]."""
        total = torch.zeros_like(inputs, dtype=torch.float32)
        for expert, modules in enumerate(self.experts):
            gate = self.read_matrix(modules.gate)
            up = self.read_matrix(modules.up)
            down = self.read_matrix(modules.down)
            for chunk in tokens_routed_to(expert, topk_ids, topk_weights):
                outputs = self.intermediate(inputs, gate, up, chunk.indices) @ down.T.to(inputs.dtype)
                total.index_add_(0, chunk.indices, outputs.float().mul_(chunk.router_weights[:, None]))
        return total.to(inputs.dtype)


# Makes the stand-in for one layer's routed experts. It takes the arguments of `StreamedExperts`.
ExpertsFactory = Callable[[Weights, str, Activation], StreamedExperts]
