"""Routed experts in plain torch, in float64."""

import torch

from quant_methods.kernels.int4 import Int4, dequantize


def _matrix(weights: Int4 | torch.Tensor, expert: int) -> torch.Tensor:
    if isinstance(weights, Int4):
        return dequantize(Int4(weights.packed[expert], weights.scales[expert])).double()
    return weights[expert].double()


def experts(
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    w13: Int4 | torch.Tensor,
    w2: Int4 | torch.Tensor,
    expert_map: torch.Tensor | None = None,
) -> torch.Tensor:
    """The weighted sum of each token's SiLU-gated experts.

    x             [tokens, hidden]
    topk_weights  [tokens, topk]
    topk_ids      [tokens, topk], where a negative id is no expert
    w13           [local experts, 2 * intermediate, hidden], the gate first
    w2            [local experts, hidden, intermediate]
    expert_map    [experts]: each expert's local index, or -1 where another rank holds it
    """
    local_ids = topk_ids
    if expert_map is not None:
        local_ids = torch.where(topk_ids < 0, -1, expert_map[topk_ids])
    out = torch.zeros_like(x, dtype=torch.float64)
    for expert in local_ids[local_ids >= 0].unique().tolist():
        # This is zero for a token that did not choose the expert.
        router_weights = (topk_weights.double() * (local_ids == expert)).sum(-1, keepdim=True)
        gate, up = (x.double() @ _matrix(w13, expert).T).chunk(2, -1)
        activated = torch.nn.functional.silu(gate) * up
        out += router_weights * (activated @ _matrix(w2, expert).T)
    return out.to(x.dtype)
