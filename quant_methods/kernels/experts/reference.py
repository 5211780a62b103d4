import torch

from quant_methods.kernels.int4 import Int4, dequantize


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
    gate_up, down = ((dequantize(w) if isinstance(w, Int4) else w).double() for w in (w13, w2))
    local = topk_ids if expert_map is None else torch.where(topk_ids < 0, -1, expert_map[topk_ids])
    out = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(len(down)):
        share = (topk_weights.double() * (local == expert)).sum(-1, keepdim=True)
        gate, up = (x.double() @ gate_up[expert].T).chunk(2, -1)
        out += share * ((torch.nn.functional.silu(gate) * up) @ down[expert].T)
    return out.to(x.dtype)
