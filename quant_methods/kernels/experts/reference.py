"""Routed experts in plain torch, in float64."""

from collections.abc import Callable

import torch
from torch.nn import functional

from quant_methods.kernels.experts.form import SWIGLU, Activation, Biases
from quant_methods.kernels.int4 import Int4, dequantize


def _matrix(weights: Int4 | torch.Tensor, expert: int) -> torch.Tensor:
    if isinstance(weights, Int4):
        return dequantize(Int4(weights.packed[expert], weights.scales[expert])).double()
    return weights[expert].double()


def _function(x: torch.Tensor, activation: Activation) -> torch.Tensor:
    if activation.function == "silu":
        return x * torch.sigmoid(activation.slope * x)
    if activation.function == "relu2":
        return x.relu().square()
    return functional.gelu(x, approximate="tanh" if activation.function == "gelu_tanh" else "none")


def _activate(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    if not activation.is_gated:
        return _function(gate_up, activation)
    gate, up = (gate_up[:, ::2], gate_up[:, 1::2]) if activation.is_interleaved else gate_up.chunk(2, -1)
    limit = activation.limit
    if activation.limits_the_result:
        gate = _function(gate, activation).clamp(max=limit)
    else:
        gate = _function(gate.clamp(max=limit), activation)
    return gate * (up.clamp(-limit, limit) + activation.up_offset)


def experts(
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    w13: Int4 | torch.Tensor,
    w2: Int4 | torch.Tensor,
    expert_map: torch.Tensor | None = None,
    activation: Activation = SWIGLU,
    biases: Biases | None = None,
    rounded: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.double,
) -> torch.Tensor:
    """The weighted sum of each token's experts.

    x             [tokens, hidden]
    topk_weights  [tokens, topk]
    topk_ids      [tokens, topk], where a negative id is no expert
    w13           [local experts, 2 * intermediate, hidden], or half the rows without a gate
    w2            [local experts, hidden, intermediate]
    expert_map    [experts]: each expert's local index, or -1 where another rank holds it
    rounded       gives the input of a product, in float64
    """
    local_ids = topk_ids
    if expert_map is not None:
        local_ids = torch.where(topk_ids < 0, -1, expert_map[topk_ids])
    out = torch.zeros_like(x, dtype=torch.float64)
    for expert in local_ids[local_ids >= 0].unique().tolist():
        # This is zero for a token that did not choose the expert.
        router_weights = (topk_weights.double() * (local_ids == expert)).sum(-1, keepdim=True)
        gate_up = rounded(x) @ _matrix(w13, expert).T + (biases.w13[expert] if biases else 0)
        output = rounded(_activate(gate_up, activation)) @ _matrix(w2, expert).T + (biases.w2[expert] if biases else 0)
        out += router_weights * output
    return out.to(x.dtype)
