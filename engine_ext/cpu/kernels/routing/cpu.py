"""Routing by a softmax in numba, where torch would take four operations."""

import numpy as np
import torch

from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.launches import launch
from quant_methods.kernels.simd.vectors import Array


@v.inlined
def _choose(logits: Array, ids: Array) -> None:
    """An insertion sort, which keeps only as many as `ids` holds."""
    top_k = len(ids)
    for expert in range(len(logits)):
        place = min(expert, top_k)
        while place > 0 and logits[expert] > logits[ids[place - 1]]:
            if place < top_k:
                ids[place] = ids[place - 1]
            place -= 1
        if place < top_k:
            ids[place] = expert


@v.uncounted
def _softmax_topk(logits: Array, num_experts: int, top_k: int, renormalize: bool, weights: Array, ids: Array) -> None:
    """`logits` is [tokens, num_experts]. `weights` and `ids` are [tokens, top_k]."""
    for token in range(len(ids) // top_k):
        own_logits = logits[token * num_experts : (token + 1) * num_experts]
        own_ids = ids[token * top_k : (token + 1) * top_k]
        _choose(own_logits, own_ids)
        largest = own_logits[own_ids[0]]
        total = np.float32(0)
        for i in range(top_k if renormalize else num_experts):
            total += np.exp(own_logits[own_ids[i] if renormalize else i] - largest)
        for i in range(top_k):
            weights[token * top_k + i] = np.exp(own_logits[own_ids[i]] - largest) / total


def softmax_topk(router_logits: torch.Tensor, top_k: int, renormalize: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """As the reference."""
    num_tokens, num_experts = router_logits.shape
    weights = router_logits.new_empty(num_tokens, top_k, dtype=torch.float32)
    ids = router_logits.new_empty(num_tokens, top_k, dtype=torch.int32)
    launch(_softmax_topk, router_logits.float().contiguous(), num_experts, top_k, renormalize, weights, ids)
    return weights, ids
