"""INT4 experts in Triton. An assignment is one token's choice of one expert.

For few tokens, each assignment reads its expert on its own, in two launches. For many, assignments are sorted into
blocks that share an expert. Neither uses an atomic, so a result is the same on every run.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from quant_methods.kernels.linear.cuda_int4 import PANEL, Panels, product
from quant_methods.kernels.tuning.tiles import Gpu, Tiers, tiers_for


class Tile(NamedTuple):
    panels: int
    depth: int  # Columns in a step, at least 128.
    warps: int
    stages: int


class Tiling(NamedTuple):
    block: int  # Assignments that share a read of their expert. With 1, they are not sorted.
    gate_up: Tile
    down: Tile


@triton.jit
def _local_experts(
    topk_ids: tl.tensor, expert_map: tl.tensor, at: tl.tensor, mask: tl.tensor, EXPERTS: tl.constexpr
) -> tl.tensor:
    """-1 where the assignment has no expert on this rank."""
    ids = tl.load(topk_ids + at, mask=mask, other=0).to(tl.int32)
    known = mask & (ids >= 0) & (ids < EXPERTS)
    if expert_map is not None:
        ids = tl.load(expert_map + ids, mask=known, other=0).to(tl.int32)
    return tl.where(known, ids, -1)


@triton.jit
def _activate(total: tl.tensor) -> tl.tensor:
    """Halves the rows, which are eight gates and then eight ups."""
    ROWS: tl.constexpr = total.shape[0] // 2
    gate, up = total.reshape(ROWS // 8, 2, 8, total.shape[1]).permute(0, 2, 3, 1).split()
    return (gate * tl.sigmoid(gate) * up).reshape(ROWS, total.shape[1])


@triton.jit
def _diagonal(total: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """Sums the products of each part of the rows with its own input.

    Not with `tl.sum`: on sm_90, Triton 3.8 stops pairing BF16 arithmetic in a kernel that has a reduction.
    """
    ROWS: tl.constexpr = total.shape[0] // PARTS
    terms = tl.gather(total, tl.arange(0, total.shape[0])[:, None] // ROWS, 1).reshape(PARTS, ROWS).trans()
    for level in tl.static_range(1, 6):
        if PARTS >> level:
            left, right = terms.reshape(ROWS, PARTS >> level, 2).split()
            terms = left + right
    return terms


@triton.jit
def few_gate_up_kernel(
    x: tl.tensor,
    packed: tl.tensor,
    scales: tl.tensor,
    topk_weights: tl.tensor,
    topk_ids: tl.tensor,
    expert_map: tl.tensor,
    inner: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    GROUP: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOPK: tl.constexpr,
    PANELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One panel for one assignment. Its columns are dealt among the tile's rows, so one token fills the GPU."""
    panel, assignment = tl.program_id(0), tl.program_id(1)
    expert = _local_experts(topk_ids, expert_map, assignment, assignment >= 0, EXPERTS)
    if expert < 0:
        return
    part = tl.arange(0, 16)
    total = product(
        packed,
        scales,
        tl.full([PANELS], 0, tl.int32) + expert * (INNER // 8) + panel,
        tl.arange(0, PANELS),
        x + assignment // TOPK * HIDDEN + 0 * part,
        tl.where(part < PANELS, part, HIDDEN),
        HIDDEN,
        GROUP,
        DEPTH,
        PANELS,
    )
    values = _activate(_diagonal(total, PANELS)) * tl.load(topk_weights + assignment).to(tl.float32)
    tl.store(inner + assignment * INNER + panel * 8 + tl.arange(0, 8)[:, None], values)


@triton.jit
def few_down_kernel(
    inner: tl.tensor,
    packed: tl.tensor,
    scales: tl.tensor,
    topk_ids: tl.tensor,
    expert_map: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    GROUP: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOPK: tl.constexpr,
    CHOICES: tl.constexpr,
    PANELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The same rows of all of a token's experts, side by side in one tile, and their sum."""
    EACH: tl.constexpr = PANELS // CHOICES
    token, choice, column = tl.program_id(1), tl.arange(0, PANELS) // EACH, tl.arange(0, max(CHOICES, 16))
    panel = tl.program_id(0) * EACH + tl.arange(0, PANELS) % EACH
    expert = _local_experts(topk_ids, expert_map, token * TOPK + choice, choice < TOPK, EXPERTS)
    written = _local_experts(topk_ids, expert_map, token * TOPK + column, column < TOPK, EXPERTS) >= 0
    total = product(
        packed,
        scales,
        expert * (HIDDEN // 16) + panel,
        tl.where((expert >= 0) & (panel < HIDDEN // 16), 0, INNER),
        inner + (token * TOPK + column) * INNER,
        tl.where(written, 0, INNER),
        INNER,
        GROUP,
        DEPTH,
        1,
    )
    row = tl.program_id(0) * EACH * 16 + tl.arange(0, EACH * 16)[:, None]
    tl.store(out + token * HIDDEN + row, _diagonal(total, CHOICES), mask=row < HIDDEN)


@triton.jit(do_not_specialize=["assignments", "blocks"])
def align_kernel(
    topk_ids: tl.tensor,
    expert_map: tl.tensor,
    block_experts: tl.tensor,
    block_members: tl.tensor,
    assignments: tl.tensor,
    blocks: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One expert lists its assignments. Its first block follows from their rank alone, which leaves empty blocks."""
    expert, lane = tl.program_id(0), tl.arange(0, TILE)
    earlier = tl.zeros([TILE], tl.int32)
    for at in range(0, assignments, TILE):
        ids = _local_experts(topk_ids, expert_map, at + lane, at + lane < assignments, EXPERTS)
        earlier += ((ids >= 0) & (ids < expert)).to(tl.int32)
    before = tl.sum(earlier, 0)
    first = before // BLOCK + tl.minimum(expert, before)
    members, count = block_members + first * BLOCK, 0
    for at in range(0, assignments, TILE):
        own = _local_experts(topk_ids, expert_map, at + lane, at + lane < assignments, EXPERTS) == expert
        tl.store(members + count + tl.cumsum(own.to(tl.int32), 0) - 1, at + lane, mask=own)
        count += tl.sum(own.to(tl.int32), 0)
    used = tl.cdiv(count, BLOCK)
    tl.store(members + count + lane, -1, mask=count + lane < used * BLOCK)
    end = (before + count) // BLOCK + tl.minimum(expert + 1, before + count)
    end = tl.where(expert == tl.num_programs(0) - 1, blocks, end)
    for at in range(first, end, TILE):
        tl.store(block_experts + at + lane, tl.where(at + lane < first + used, expert, -1), mask=at + lane < end)


@triton.jit
def many_kernel(
    x: tl.tensor,
    packed: tl.tensor,
    scales: tl.tensor,
    topk_weights: tl.tensor,
    block_experts: tl.tensor,
    block_members: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    TOPK: tl.constexpr,
    BLOCK: tl.constexpr,
    PANELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A row of `out` for each assignment in a block. Given `topk_weights`, this is gate and up, else down."""
    expert = tl.load(block_experts + tl.program_id(1))
    member = tl.load(block_members + tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    if expert < 0:
        return
    panel = tl.program_id(0) * PANELS + tl.arange(0, PANELS)
    total = product(
        packed,
        scales,
        expert * (ROWS // 16) + panel,
        tl.where(panel < ROWS // 16, 0, COLUMNS),
        x + member // TOPK * COLUMNS,
        tl.where(member >= 0, 0, COLUMNS),
        COLUMNS,
        GROUP,
        DEPTH,
        1,
    )
    WIDTH: tl.constexpr = ROWS if topk_weights is None else ROWS // 2
    if topk_weights is not None:
        total = _activate(total) * tl.load(topk_weights + member, mask=member >= 0, other=0).to(tl.float32)[None, :]
    row = tl.program_id(0) * total.shape[0] + tl.arange(0, total.shape[0])[:, None]
    tl.store(out + member[None, :] * WIDTH + row, total, mask=(member >= 0)[None, :] & (row < WIDTH))


@triton.jit
def sum_kernel(
    outer: tl.tensor,
    topk_ids: tl.tensor,
    expert_map: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOPK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, row = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for choice in tl.static_range(TOPK):
        at = token * TOPK + choice
        written = _local_experts(topk_ids, expert_map, at, at >= 0, EXPERTS) >= 0
        total += tl.load(outer + at * HIDDEN + row, mask=written & (row < HIDDEN), other=0).to(tl.float32)
    tl.store(out + token * HIDDEN + row, total, mask=row < HIDDEN)


_TILE = 1024


def shape_name(hidden: int, intermediate: int, group_size: int) -> str:
    return f"experts {hidden}x{intermediate} in groups of {group_size}"


def tilings(gpu: Gpu, shape: str) -> Tiers[Tiling]:
    """By the mean number of assignments to an expert."""
    return tiers_for(gpu, lambda block, gate_up, down: Tiling(block, Tile(*gate_up), Tile(*down)), shape, "experts")


def _options(tile: Tile) -> dict[str, int]:
    return {
        "PANELS": tile.panels,
        "DEPTH": tile.depth,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


def experts(
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    w13: Panels,
    w2: Panels,
    expert_map: torch.Tensor | None,
    tiling: Tiling,
    out: torch.Tensor,
    inner: torch.Tensor,
    outer: torch.Tensor,
) -> None:
    """As the reference, into `out`. `inner` and `outer` are room for [assignments, intermediate] and [.., hidden].

    All are contiguous, and `out` may share its memory with `inner` only if the assignments are sorted.
    """
    (tokens, hidden), topk, local = x.shape, topk_ids.shape[1], len(w13.packed)
    width, group_size = w13.packed.shape[1] * PANEL // 2, hidden * PANEL // w13.scales.shape[2]
    assignments, known = tokens * topk, local if expert_map is None else len(expert_map)
    x, topk_weights, topk_ids = x.contiguous(), topk_weights.contiguous(), topk_ids.contiguous()
    routes, gate_up, down = (topk_ids, expert_map), _options(tiling.gate_up), _options(tiling.down)

    if tiling.block == 1:
        sizes, choices = (hidden, width, group_size, known, topk), triton.next_power_of_2(topk)
        few_gate_up_kernel[2 * width // PANEL, assignments](x, *w13, topk_weights, *routes, inner, *sizes, **gate_up)
        down["PANELS"] = max(down["PANELS"], choices)
        programs = triton.cdiv(hidden // PANEL, down["PANELS"] // choices)
        few_down_kernel[programs, tokens](inner, *w2, *routes, out, *sizes, choices, **down)
        return

    count = assignments // tiling.block + min(local, assignments)
    blocks = x.new_empty(count, dtype=torch.int32), x.new_empty(count, tiling.block, dtype=torch.int32)
    align_kernel[(local,)](*routes, *blocks, assignments, count, known, tiling.block, _TILE)
    many_kernel[triton.cdiv(2 * width // PANEL, tiling.gate_up.panels), count](
        x, *w13, topk_weights, *blocks, inner, 2 * width, hidden, group_size, topk, tiling.block, **gate_up
    )
    many_kernel[triton.cdiv(hidden // PANEL, tiling.down.panels), count](
        inner, *w2, None, *blocks, outer, hidden, width, group_size, 1, tiling.block, **down
    )
    sum_kernel[tokens, triton.cdiv(hidden, _TILE)](outer, *routes, out, hidden, known, topk, _TILE)
