"""A calibration's change of basis, in plain torch."""

import torch


def _multiply(vectors: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    """[tokens, key heads, group, head size], each by its key head's matrix."""
    return torch.einsum("thgi,hij->thgj", vectors, matrices)


def transform(
    query: torch.Tensor, key: torch.Tensor, mean: torch.Tensor, matrices: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns query @ query matrix and (key - mean) @ key matrix, with the matrices of each one's key head.

    query     [tokens, heads * head size], or with those two apart
    key       [tokens, key heads * head size], likewise
    mean      [key heads, head size]
    matrices  [2, key heads, head size, head size]: those of the queries, and then those of the keys
    """
    kv_heads, head_size = mean.shape
    group = query.shape[1:].numel() // (kv_heads * head_size)
    query_matrices = matrices[0]
    key_matrices = matrices[1]
    queries = query.reshape(-1, kv_heads, group, head_size)
    centred_keys = key.reshape(-1, kv_heads, 1, head_size) - mean[:, None]
    new_query = _multiply(queries, query_matrices).reshape(query.shape)
    new_key = _multiply(centred_keys, key_matrices).reshape(key.shape)
    return new_query, new_key
