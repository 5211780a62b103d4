"""A calibration's change of basis. A GPU runs this too, where torch.compile traces it with the rest of the layer."""

import torch


def _product(rows: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    return torch.einsum("thgi,hij->thgj", rows, matrices)


def transform(
    query: torch.Tensor, key: torch.Tensor, mean: torch.Tensor, matrices: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens are rows. `mean` is [key heads, size], and `matrices` [2, key heads, size, size], the queries' first."""
    heads, size = mean.shape
    queries = query.reshape(-1, heads, query.shape[1:].numel() // (heads * size), size)
    keys = key.reshape(-1, heads, 1, size) - mean[:, None]
    return _product(queries, matrices[0]).reshape(query.shape), _product(keys, matrices[1]).reshape(key.shape)
