"""The recurrence and its convolution in plain torch, in float64."""

from itertools import pairwise

import torch

from engine_ext.cpu.kernels.recurrence.sequences import Sequences


def convolve(x: torch.Tensor, weight: torch.Tensor, states: torch.Tensor, sequences: Sequences) -> torch.Tensor:
    """A causal convolution of each channel on its own.

    x       [tokens, channels]
    weight  [channels, width]
    states  [blocks, width - 1, channels]: the inputs before these, which it updates
    """
    out = torch.empty_like(x, dtype=torch.float32)
    width = weight.shape[1]
    for request, (start, end) in enumerate(pairwise(sequences.query_start_loc.tolist())):
        state = states[sequences.block_ids[request]]
        inputs = torch.cat([state if sequences.has_state[request] else torch.zeros_like(state), x[start:end]])
        out[start:end] = (inputs.double().unfold(0, width, 1) * weight).sum(-1)
        state.copy_(inputs[1 - width :])
    return out


def scan(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    decay: torch.Tensor,
    strength: torch.Tensor,
    states: torch.Tensor,
    sequences: Sequences,
    has_delta_rule: bool,
) -> torch.Tensor:
    """Updates the states, and returns float32 [tokens, heads, value size].

    query, key  [tokens, key heads, key size]. Each key head serves a run of heads.
    value       [tokens, heads, value size]
    decay       [tokens, heads, key size or 1]
    strength    [tokens, heads]
    states      [blocks, heads, value size, key size]
    """
    group = value.shape[1] // key.shape[1]
    query, key = (x.double().repeat_interleave(group, 1) for x in (query, key))
    out = torch.empty_like(value, dtype=torch.float32)
    for request, (start, end) in enumerate(pairwise(sequences.query_start_loc.tolist())):
        stored = states[sequences.block_ids[request]]
        state = stored.double() if sequences.has_state[request] else torch.zeros_like(stored, dtype=torch.float64)
        for token in range(start, end):
            state = state * decay[token, :, None]
            update = value[token].double()
            if has_delta_rule:
                update = update - torch.einsum("hvk,hk->hv", state, key[token])
            state = state + (strength[token, :, None] * update)[..., None] * key[token, :, None]
            out[token] = torch.einsum("hvk,hk->hv", state, query[token])
        stored.copy_(state)
    return out
