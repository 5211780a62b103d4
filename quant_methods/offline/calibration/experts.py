"""Routed experts that are read from the checkpoint one at a time."""

from collections.abc import Callable

import torch

from quant_methods.offline.checkpoint.weights import Weights

_CHUNK_TOKENS = {"cpu": 2048, "cuda": 1 << 16}  # A CPU spends more on fresh memory than on the products.

Routes = tuple[torch.Tensor, torch.Tensor]  # Tokens, and the router's share of each.


def in_chunks(tokens: torch.Tensor, shares: torch.Tensor) -> list[Routes]:
    size = _CHUNK_TOKENS[tokens.device.type]
    return list(zip(tokens.split(size), shares.float().split(size), strict=True))


def routes_to(expert: int, chosen: torch.Tensor, shares: torch.Tensor) -> list[Routes]:
    tokens, slots = torch.where(chosen == expert)
    return in_chunks(tokens, shares[tokens, slots])


class StreamedExperts(torch.nn.Module):
    """Stands in for a layer's routed experts, and reads each when its turn comes."""

    def __init__(self, weights: Weights, layer: str, activation: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.weights, self.names, self.activation = weights, weights.experts_of(layer), activation

    def matrices(self, expert: int) -> list[torch.Tensor]:
        return [self.weights.expert_matrix(module) for module in self.names[expert]]

    def hidden(self, inputs: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        rows = inputs.index_select(0, tokens)
        return self.activation(rows @ gate.T.to(rows.dtype)) * (rows @ up.T.to(rows.dtype))

    def forward(self, inputs: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        total = torch.zeros_like(inputs, dtype=torch.float32)
        for expert in range(len(self.names)):
            gate, up, down = self.matrices(expert)
            for tokens, own in routes_to(expert, chosen, shares):
                outputs = self.hidden(inputs, gate, up, tokens) @ down.T.to(inputs.dtype)
                total.index_add_(0, tokens, outputs.float().mul_(own[:, None]))
        return total.to(inputs.dtype)
