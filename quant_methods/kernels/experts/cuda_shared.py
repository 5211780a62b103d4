"""The steps that the Triton kernels for few tokens and for many both take."""

import triton
import triton.language as tl

from quant_methods.kernels.linear.cuda_int4 import GATES_PER_PANEL


@triton.jit
def local_experts(
    topk_ids_ptr: tl.tensor,
    expert_map_ptr: tl.tensor,
    assignments: tl.tensor,
    mask: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
) -> tl.tensor:
    """Each assignment's expert, by its index on this rank. It is -1 if that has none, or if `mask` is false.

    `expert_map_ptr` is [NUM_EXPERTS], or None if every expert is on this rank.
    """
    ids = tl.load(topk_ids_ptr + assignments, mask=mask, other=0).to(tl.int32)
    is_expert = mask & (ids >= 0) & (ids < NUM_EXPERTS)
    if expert_map_ptr is not None:
        ids = tl.load(expert_map_ptr + ids, mask=is_expert, other=0).to(tl.int32)
    return tl.where(is_expert, ids, -1)


@triton.jit
def silu_and_mul(gate_up: tl.tensor) -> tl.tensor:
    """silu(gate) * up, from [2 * rows, inputs] to [rows, inputs]. Each panel has eight gates and then their ups."""
    ROWS: tl.constexpr = gate_up.shape[0] // 2
    INPUTS: tl.constexpr = gate_up.shape[1]
    by_panel = gate_up.reshape(ROWS // GATES_PER_PANEL, 2, GATES_PER_PANEL, INPUTS)
    gate, up = by_panel.permute(0, 2, 3, 1).split()
    return (gate * tl.sigmoid(gate) * up).reshape(ROWS, INPUTS)
