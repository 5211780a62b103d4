"""The Triton kernels for many tokens, in which assignments are sorted into blocks that share a read of their expert.

As in vLLM's `moe_align_block_size`, a block here is BLOCK assignments to one expert. It is not a block of the cache.

    block_experts      int32 [blocks]           each block's expert on this rank, or -1 if the block is empty
    block_assignments  int32 [blocks, BLOCK]    the assignments of each block that has an expert, padded with -1
"""

import triton
import triton.language as tl

from quant_methods.kernels.experts.cuda_shared import activate, local_experts, weighted_biases
from quant_methods.kernels.experts.form import Activation
from quant_methods.kernels.linear.cuda_int4 import PANEL_ROWS, product


@triton.jit
def _first_block(num_earlier: tl.tensor, expert: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """An expert's first block, given how many assignments the experts before it have.

    This leaves room for their full blocks, and for a partly filled one for each of them that may have an assignment. So
    no program has to wait for another, at the price of some empty blocks.
    """
    return num_earlier // BLOCK + tl.minimum(expert, num_earlier)


@triton.jit(do_not_specialize=["num_assignments", "num_blocks"])
def align_kernel(
    topk_ids_ptr: tl.tensor,
    expert_map_ptr: tl.tensor,
    block_experts_ptr: tl.tensor,
    block_assignments_ptr: tl.tensor,
    num_assignments: tl.tensor,
    num_blocks: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Fill `block_experts` and `block_assignments` from `topk_ids`, which is [num_assignments].

    The grid is [experts on this rank]. A program lists its own expert's assignments, reading TILE at a time.
    """
    tl.static_assert(BLOCK <= TILE)
    expert = tl.program_id(0)
    lanes = tl.arange(0, TILE)

    earlier_by_lane = tl.zeros([TILE], tl.int32)
    for start in range(0, num_assignments, TILE):
        assignments = start + lanes
        experts = local_experts(topk_ids_ptr, expert_map_ptr, assignments, assignments < num_assignments, NUM_EXPERTS)
        earlier_by_lane += ((experts >= 0) & (experts < expert)).to(tl.int32)
    num_earlier = tl.sum(earlier_by_lane, 0)
    first_block = _first_block(num_earlier, expert, BLOCK)

    list_ptr = block_assignments_ptr + first_block * BLOCK
    num_own = 0
    for start in range(0, num_assignments, TILE):
        assignments = start + lanes
        experts = local_experts(topk_ids_ptr, expert_map_ptr, assignments, assignments < num_assignments, NUM_EXPERTS)
        is_own = experts == expert
        tl.store(list_ptr + num_own + tl.cumsum(is_own.to(tl.int32), 0) - 1, assignments, mask=is_own)
        num_own += tl.sum(is_own.to(tl.int32), 0)
    num_used_blocks = tl.cdiv(num_own, BLOCK)
    tl.store(list_ptr + num_own + lanes, -1, mask=num_own + lanes < num_used_blocks * BLOCK)

    # A program also marks the empty blocks up to the next expert's first. The last one marks all that are left.
    end_block = _first_block(num_earlier + num_own, expert + 1, BLOCK)
    end_block = tl.where(expert == tl.num_programs(0) - 1, num_blocks, end_block)
    for start in range(first_block, end_block, TILE):
        blocks = start + lanes
        is_in_range = blocks < end_block
        expert_ptrs = block_experts_ptr + start + lanes
        tl.store(expert_ptrs, tl.where(blocks < first_block + num_used_blocks, expert, -1), mask=is_in_range)


@triton.jit
def many_kernel(
    x_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    block_experts_ptr: tl.tensor,
    block_assignments_ptr: tl.tensor,
    out_ptr: tl.tensor,
    activation: Activation,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    ASSIGNMENTS_PER_INPUT: tl.constexpr,
    BLOCK: tl.constexpr,
    PANELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One projection of every assignment a, whose input is x[a // ASSIGNMENTS_PER_INPUT].

    With `topk_weights`, it is gate and up:  out[a] = topk_weights[a] * activation(w13 @ input + bias)
    With None for them, it is down:          out[a] = w2 @ input

    x               [inputs, COLUMNS]
    packed, scales  the `CudaPanels` of [experts, ROWS, COLUMNS] weights
    biases          [experts, ROWS] in the panels' order, or None. Those of w2 are added in the sum.
    topk_weights    [assignments]
    out             [assignments, ROWS / 2] for a gate and its up, and otherwise [assignments, ROWS]

    The grid is [shares of an expert's panels, blocks].
    """
    EXPERT_PANELS: tl.constexpr = ROWS // PANEL_ROWS
    block = tl.program_id(1)
    expert = tl.load(block_experts_ptr + block)
    assignments = tl.load(block_assignments_ptr + block * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    if expert < 0:
        return

    panels = tl.program_id(0) * PANELS + tl.arange(0, PANELS)
    panel_ids = expert * EXPERT_PANELS + panels
    panel_first_chunks = tl.where(panels < EXPERT_PANELS, 0, COLUMNS)
    input_ptrs = x_ptr + assignments // ASSIGNMENTS_PER_INPUT * COLUMNS
    is_assignment = assignments >= 0
    input_first_chunks = tl.where(is_assignment, 0, COLUMNS)
    total = product(
        packed_ptr,
        scales_ptr,
        panel_ids,
        panel_first_chunks,
        input_ptrs,
        input_first_chunks,
        COLUMNS=COLUMNS,
        GROUP_SIZE=GROUP_SIZE,
        DEPTH=DEPTH,
        CHUNK_STRIDE=1,
    )

    OUT_WIDTH: tl.constexpr = ROWS // 2 if topk_weights_ptr is not None and activation.is_gated else ROWS
    if biases_ptr is not None:
        bias_rows = tl.program_id(0) * total.shape[0] + tl.arange(0, total.shape[0])[:, None]
        total += tl.load(biases_ptr + expert * ROWS + bias_rows, mask=bias_rows < ROWS, other=0).to(tl.float32)
    if topk_weights_ptr is not None:
        total = activate(total, activation)
        total *= tl.load(topk_weights_ptr + assignments, mask=is_assignment, other=0).to(tl.float32)[None, :]
    rows = tl.program_id(0) * total.shape[0] + tl.arange(0, total.shape[0])[:, None]
    tl.store(out_ptr + assignments[None, :] * OUT_WIDTH + rows, total, mask=is_assignment[None, :] & (rows < OUT_WIDTH))


@triton.jit
def sum_kernel(
    expert_outputs_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    topk_ids_ptr: tl.tensor,
    expert_map_ptr: tl.tensor,
    out_ptr: tl.tensor,
    HIDDEN: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    TOPK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """out[token] = the sum of expert_outputs[a] + topk_weights[a] * bias over the token's assignments a on this rank.

    expert_outputs          [assignments, HIDDEN]
    biases                  [experts, HIDDEN], or None
    topk_weights, topk_ids  [tokens, TOPK]
    out                     [tokens, HIDDEN]

    The grid is [tokens, tiles of HIDDEN].
    """
    token = tl.program_id(0).to(tl.int64)
    offsets = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for choice in tl.static_range(TOPK):
        assignment = token * TOPK + choice
        always = assignment >= 0  # As a mask.
        is_written = local_experts(topk_ids_ptr, expert_map_ptr, assignment, always, NUM_EXPERTS) >= 0
        mask = is_written & (offsets < HIDDEN)
        total += tl.load(expert_outputs_ptr + assignment * HIDDEN + offsets, mask=mask, other=0).to(tl.float32)
    if biases_ptr is not None:
        total += weighted_biases(
            biases_ptr, topk_weights_ptr, topk_ids_ptr, expert_map_ptr, token, offsets, HIDDEN, NUM_EXPERTS, TOPK
        )
    tl.store(out_ptr + token * HIDDEN + offsets, total, mask=offsets < HIDDEN)
