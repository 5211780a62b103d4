"""Routing by a softmax in plain torch, in float64."""

import torch


def softmax_topk(logits: torch.Tensor, top_k: int, renormalize: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The float32 weights and the int32 ids of each token's likeliest experts. Of two that tie, the first wins."""
    weights, ids = logits.double().softmax(-1).sort(descending=True, stable=True)
    weights = weights[:, :top_k]
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights.float(), ids[:, :top_k].int()
