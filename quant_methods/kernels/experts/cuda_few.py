"""The two Triton kernels for few tokens, in which each assignment reads its expert's weights on its own.

A tensor core multiplies by at least 16 inputs, and here each panel has only one. So a tile is cut into parts, each with
its own input, and only the products of a part with its own input are kept.
"""

import triton
import triton.language as tl

from quant_methods.kernels.experts.cuda_shared import activate, local_experts, weighted_biases
from quant_methods.kernels.experts.form import Activation
from quant_methods.kernels.linear.cuda_int4 import GATES_PER_PANEL, PANEL_ROWS, product


@triton.jit
def _sum_diagonal(total: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """out[r, 0] = the sum over parts p of total[p * ROWS + r, p]. `total` is [PARTS * ROWS, inputs]."""
    tl.static_assert(PARTS <= 32)
    ROWS: tl.constexpr = total.shape[0] // PARTS
    own_inputs = tl.arange(0, total.shape[0])[:, None] // ROWS
    terms = tl.gather(total, own_inputs, 1).reshape(PARTS, ROWS).trans()
    # This is not `tl.sum`, because on sm_90, Triton 3.8 stops pairing BF16 arithmetic in a kernel that has a reduction.
    for level in tl.static_range(1, 6):
        if PARTS >> level:
            left, right = terms.reshape(ROWS, PARTS >> level, 2).split()
            terms = left + right
    return terms


@triton.jit
def few_gate_up_kernel(
    x_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    topk_ids_ptr: tl.tensor,
    expert_map_ptr: tl.tensor,
    activated_ptr: tl.tensor,
    activation: Activation,
    HIDDEN: tl.constexpr,
    INTERMEDIATE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    TOPK: tl.constexpr,
    PANELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """activated[assignment] = topk_weights[assignment] * activation(w13 @ x[token] + bias).

    x                       [tokens, HIDDEN]
    packed, scales          the `CudaPanels` of w13
    biases                  [experts, rows of w13] in the panels' order, or None
    topk_weights, topk_ids  [tokens, TOPK]
    activated               [assignments, INTERMEDIATE]

    The grid is [panels of w13, assignments]. A program does only one panel, so that even one token fills the GPU. Its
    tile has that panel in each of its PANELS parts, which share the columns out by taking the chunks in turn.
    """
    panel = tl.program_id(0)
    assignment = tl.program_id(1)
    always = assignment >= 0  # As a mask.
    expert = local_experts(topk_ids_ptr, expert_map_ptr, assignment, always, NUM_EXPERTS)
    if expert < 0:
        return

    PANEL_OUTPUTS: tl.constexpr = GATES_PER_PANEL if activation.is_gated else PANEL_ROWS
    inputs = tl.arange(0, 16)
    panel_id = expert * (INTERMEDIATE // PANEL_OUTPUTS) + panel
    panel_ids = tl.full([PANELS], 0, tl.int32) + panel_id
    panel_first_chunks = tl.arange(0, PANELS)
    input_ptrs = x_ptr + assignment // TOPK * HIDDEN + 0 * inputs  # Every input is the same token.
    input_first_chunks = tl.where(inputs < PANELS, inputs, HIDDEN)
    total = product(
        packed_ptr,
        scales_ptr,
        panel_ids,
        panel_first_chunks,
        input_ptrs,
        input_first_chunks,
        COLUMNS=HIDDEN,
        GROUP_SIZE=GROUP_SIZE,
        DEPTH=DEPTH,
        CHUNK_STRIDE=PANELS,
    )

    gate_up = _sum_diagonal(total, PANELS)
    if biases_ptr is not None:
        gate_up += tl.load(biases_ptr + panel_id * PANEL_ROWS + tl.arange(0, PANEL_ROWS)[:, None]).to(tl.float32)
    activated = activate(gate_up, activation)
    activated *= tl.load(topk_weights_ptr + assignment).to(tl.float32)
    first_ptr = activated_ptr + assignment * INTERMEDIATE + panel * PANEL_OUTPUTS
    tl.store(first_ptr + tl.arange(0, PANEL_OUTPUTS)[:, None], activated)


@triton.jit
def few_down_kernel(
    activated_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    topk_ids_ptr: tl.tensor,
    expert_map_ptr: tl.tensor,
    out_ptr: tl.tensor,
    HIDDEN: tl.constexpr,
    INTERMEDIATE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    TOPK: tl.constexpr,
    PADDED_TOPK: tl.constexpr,
    PANELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """out[token] = the sum over the token's assignments a of w2 @ activated[a] + topk_weights[a] * bias.

    activated               [assignments, INTERMEDIATE]
    packed, scales          the `CudaPanels` of w2
    biases                  [experts, HIDDEN], or None
    topk_weights, topk_ids  [tokens, TOPK]
    out                     [tokens, HIDDEN]

    The grid is [shares of w2's panels, tokens]. The tile has a part for each of the token's choices, padded to a power
    of two, and each part has the same panels of its own expert.
    """
    PART_PANELS: tl.constexpr = PANELS // PADDED_TOPK
    EXPERT_PANELS: tl.constexpr = HIDDEN // PANEL_ROWS
    token = tl.program_id(1)
    panel_choices = tl.arange(0, PANELS) // PART_PANELS
    input_choices = tl.arange(0, max(PADDED_TOPK, 16))
    panels = tl.program_id(0) * PART_PANELS + tl.arange(0, PANELS) % PART_PANELS

    panel_assignments = token * TOPK + panel_choices
    panel_experts = local_experts(topk_ids_ptr, expert_map_ptr, panel_assignments, panel_choices < TOPK, NUM_EXPERTS)
    input_assignments = token * TOPK + input_choices
    input_experts = local_experts(topk_ids_ptr, expert_map_ptr, input_assignments, input_choices < TOPK, NUM_EXPERTS)
    is_written = input_experts >= 0  # The first kernel leaves the other rows of `activated` as they were.

    panel_ids = panel_experts * EXPERT_PANELS + panels
    panel_first_chunks = tl.where((panel_experts >= 0) & (panels < EXPERT_PANELS), 0, INTERMEDIATE)
    input_ptrs = activated_ptr + input_assignments * INTERMEDIATE
    input_first_chunks = tl.where(is_written, 0, INTERMEDIATE)
    total = product(
        packed_ptr,
        scales_ptr,
        panel_ids,
        panel_first_chunks,
        input_ptrs,
        input_first_chunks,
        COLUMNS=INTERMEDIATE,
        GROUP_SIZE=GROUP_SIZE,
        DEPTH=DEPTH,
        CHUNK_STRIDE=1,
    )

    rows = tl.program_id(0) * PART_PANELS * PANEL_ROWS + tl.arange(0, PART_PANELS * PANEL_ROWS)[:, None]
    out = _sum_diagonal(total, PADDED_TOPK)
    if biases_ptr is not None:
        out += weighted_biases(
            biases_ptr, topk_weights_ptr, topk_ids_ptr, expert_map_ptr, token, rows, HIDDEN, NUM_EXPERTS, TOPK
        )
    tl.store(out_ptr + token * HIDDEN + rows, out, mask=rows < HIDDEN)
