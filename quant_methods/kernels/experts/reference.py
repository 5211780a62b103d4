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

    x is [tokens, hidden]; w13 is [experts, 2 * intermediate, hidden], the gate first; w2 is [experts, hidden,
    intermediate]. `expert_map` gives each expert's local index, or -1 where another rank holds it. A negative id is
    no expert.
    """
    local = topk_ids if expert_map is None else torch.where(topk_ids < 0, -1, expert_map[topk_ids])
    out = torch.zeros_like(x, dtype=torch.float64)
    for expert in local[local >= 0].unique().tolist():
        share = (topk_weights.double() * (local == expert)).sum(-1, keepdim=True)
        gate, up = (x.double() @ _matrix(w13, expert).T).chunk(2, -1)
        out += share * ((torch.nn.functional.silu(gate) * up) @ _matrix(w2, expert).T)
    return out.to(x.dtype)
