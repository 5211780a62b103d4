"""INT4 experts in Triton: their tiles, and the launches of their kernels.

For few tokens, each assignment reads its expert on its own, in two launches. For many, assignments are sorted into
blocks that share an expert, in four. Neither way uses an atomic, so a result is the same on every run.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from quant_methods.kernels.experts.cuda_few import few_down_kernel, few_gate_up_kernel
from quant_methods.kernels.experts.cuda_many import align_kernel, many_kernel, sum_kernel
from quant_methods.kernels.experts.form import SWIGLU, Activation, Biases
from quant_methods.kernels.linear.cuda_int4 import GATES_PER_PANEL, PANEL_ROWS, CudaPanels
from quant_methods.kernels.tuning.tiles import Gpu, Tiers, tiers_for

_VECTOR_TILE = 1024  # The elements that a program of the sort or of the sum takes at a time.


class Tile(NamedTuple):
    """The tile of one product. A table lists its fields in this order."""

    panels: int
    depth: int  # The columns in a chunk, at least 128.
    warps: int
    stages: int


class Tiling(NamedTuple):
    block: int  # The assignments that share a read of their expert. With 1, they are not sorted.
    gate_up: Tile
    down: Tile


def shape_name(hidden_size: int, intermediate_size: int, group_size: int) -> str:
    """The name of such experts in the tables."""
    return f"experts {hidden_size}x{intermediate_size} in groups of {group_size}"


def tilings(gpu: Gpu, shape: str) -> Tiers[Tiling]:
    """The tiers for a shape. Their load is the mean number of assignments to an expert."""

    def make_tiling(block: int, gate_up: list[int], down: list[int]) -> Tiling:
        return Tiling(block, Tile._make(gate_up), Tile._make(down))

    return tiers_for(gpu, make_tiling, shape, "experts")


def w13_row_order(num_rows: int, activation: Activation, device: torch.device) -> torch.Tensor:
    """With a gate, a panel has eight gate rows and then their up rows, which puts both results in one thread."""
    rows = torch.arange(num_rows, device=device)
    if not activation.is_gated:
        return rows
    gates_and_ups = rows.view(-1, 2).T if activation.is_interleaved else rows.view(2, -1)
    return gates_and_ups.unflatten(1, (-1, GATES_PER_PANEL.value)).transpose(0, 1).flatten()


def outputs_of_a_panel(activation: Activation) -> int:
    """Of a panel of w13."""
    return GATES_PER_PANEL.value if activation.is_gated else PANEL_ROWS.value


def experts(
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    w13: CudaPanels,
    w2: CudaPanels,
    expert_map: torch.Tensor | None,
    tiling: Tiling,
    out: torch.Tensor,
    activated: torch.Tensor,
    expert_outputs: torch.Tensor,
    activation: Activation = SWIGLU,
    biases: Biases | None = None,
) -> None:
    """As `reference.experts`, into `out`. `w13` and its biases have their rows in `w13_row_order`.

    `activated` is room for [assignments, intermediate], and `expert_outputs` for [assignments, hidden]. They and `out`
    are contiguous. `out` may share its memory with `activated` only if the assignments are sorted.
    """
    batch = _Batch(x.contiguous(), topk_weights.contiguous(), topk_ids.contiguous(), expert_map)
    sizes = _sizes_of(batch, w13, activation)
    w13_bias, w2_bias = biases or (None, None)
    layer = _Layer(w13, w2, w13_bias, w2_bias, _as_constants(activation))
    if tiling.block == 1:
        _launch_for_few(batch, layer, sizes, tiling, activated, out)
    else:
        blocks = _sort_into_blocks(batch, sizes, tiling.block)
        _launch_for_many(batch, layer, sizes, tiling, blocks, activated, expert_outputs)
        _sum_assignments(batch, layer, sizes, expert_outputs, out)


class _Batch(NamedTuple):
    x: torch.Tensor
    topk_weights: torch.Tensor
    topk_ids: torch.Tensor
    expert_map: torch.Tensor | None


class _Layer(NamedTuple):
    w13: CudaPanels
    w2: CudaPanels
    w13_bias: torch.Tensor | None
    w2_bias: torch.Tensor | None
    activation: Activation  # Its fields are constexprs.


@functools.cache
def _as_constants(activation: Activation) -> Activation:
    return Activation._make(map(tl.constexpr, activation))


class _Sizes(NamedTuple):
    num_tokens: int
    topk: int
    hidden: int
    intermediate: int
    group_size: int
    num_experts: int
    num_local_experts: int


class _Blocks(NamedTuple):
    """`cuda_many` gives their layout."""

    experts: torch.Tensor
    assignments: torch.Tensor


def _sizes_of(batch: _Batch, w13: CudaPanels, activation: Activation) -> _Sizes:
    num_tokens, hidden = batch.x.shape
    num_local_experts, num_panels, scales_per_panel = w13.scales.shape
    return _Sizes(
        num_tokens=num_tokens,
        topk=batch.topk_ids.shape[1],
        hidden=hidden,
        intermediate=num_panels * outputs_of_a_panel(activation),
        group_size=hidden * PANEL_ROWS.value // scales_per_panel,
        num_experts=num_local_experts if batch.expert_map is None else len(batch.expert_map),
        num_local_experts=num_local_experts,
    )


def _tile_arguments(tile: Tile) -> dict[str, int]:
    return {"PANELS": tile.panels, "DEPTH": tile.depth, "num_warps": tile.warps, "num_stages": tile.stages}


def _launch_for_few(
    batch: _Batch,
    layer: _Layer,
    sizes: _Sizes,
    tiling: Tiling,
    activated: torch.Tensor,
    out: torch.Tensor,
) -> None:
    layer_arguments = {
        "HIDDEN": sizes.hidden,
        "INTERMEDIATE": sizes.intermediate,
        "GROUP_SIZE": sizes.group_size,
        "NUM_EXPERTS": sizes.num_experts,
        "TOPK": sizes.topk,
    }
    grid = (layer.w13.packed.shape[1], sizes.num_tokens * sizes.topk)
    few_gate_up_kernel[grid](
        batch.x,
        layer.w13.packed,
        layer.w13.scales,
        layer.w13_bias,
        batch.topk_weights,
        batch.topk_ids,
        batch.expert_map,
        activated,
        layer.activation,
        **layer_arguments,
        **_tile_arguments(tiling.gate_up),
    )

    padded_topk = triton.next_power_of_2(sizes.topk)
    down_tile = tiling.down._replace(panels=max(tiling.down.panels, padded_topk))  # Each choice needs a panel.
    grid = (triton.cdiv(sizes.hidden // PANEL_ROWS.value, down_tile.panels // padded_topk), sizes.num_tokens)
    few_down_kernel[grid](
        activated,
        layer.w2.packed,
        layer.w2.scales,
        layer.w2_bias,
        batch.topk_weights,
        batch.topk_ids,
        batch.expert_map,
        out,
        PADDED_TOPK=padded_topk,
        **layer_arguments,
        **_tile_arguments(down_tile),
    )


def _sort_into_blocks(batch: _Batch, sizes: _Sizes, block: int) -> _Blocks:
    num_assignments = sizes.num_tokens * sizes.topk
    # Beside the full blocks, each expert that has an assignment may have one that is partly filled.
    num_blocks = num_assignments // block + min(sizes.num_local_experts, num_assignments)
    blocks = _Blocks(
        experts=batch.x.new_empty(num_blocks, dtype=torch.int32),
        assignments=batch.x.new_empty(num_blocks, block, dtype=torch.int32),
    )
    align_kernel[(sizes.num_local_experts,)](
        batch.topk_ids,
        batch.expert_map,
        blocks.experts,
        blocks.assignments,
        num_assignments,
        num_blocks,
        NUM_EXPERTS=sizes.num_experts,
        BLOCK=block,
        TILE=_VECTOR_TILE,
    )
    return blocks


def _launch_for_many(
    batch: _Batch,
    layer: _Layer,
    sizes: _Sizes,
    tiling: Tiling,
    blocks: _Blocks,
    activated: torch.Tensor,
    expert_outputs: torch.Tensor,
) -> None:
    num_blocks = len(blocks.experts)
    num_w13_panels = layer.w13.packed.shape[1]
    grid = (triton.cdiv(num_w13_panels, tiling.gate_up.panels), num_blocks)
    many_kernel[grid](
        batch.x,
        layer.w13.packed,
        layer.w13.scales,
        layer.w13_bias,
        batch.topk_weights,
        blocks.experts,
        blocks.assignments,
        activated,
        layer.activation,
        ROWS=num_w13_panels * PANEL_ROWS.value,
        COLUMNS=sizes.hidden,
        GROUP_SIZE=sizes.group_size,
        ASSIGNMENTS_PER_INPUT=sizes.topk,
        BLOCK=tiling.block,
        **_tile_arguments(tiling.gate_up),
    )

    grid = (triton.cdiv(sizes.hidden // PANEL_ROWS.value, tiling.down.panels), num_blocks)
    many_kernel[grid](
        activated,
        layer.w2.packed,
        layer.w2.scales,
        None,  # The sum adds the biases.
        None,  # Without router weights, the kernel is the down projection.
        blocks.experts,
        blocks.assignments,
        expert_outputs,
        None,
        ROWS=sizes.hidden,
        COLUMNS=sizes.intermediate,
        GROUP_SIZE=sizes.group_size,
        ASSIGNMENTS_PER_INPUT=1,
        BLOCK=tiling.block,
        **_tile_arguments(tiling.down),
    )


def _sum_assignments(
    batch: _Batch, layer: _Layer, sizes: _Sizes, expert_outputs: torch.Tensor, out: torch.Tensor
) -> None:
    grid = (sizes.num_tokens, triton.cdiv(sizes.hidden, _VECTOR_TILE))
    sum_kernel[grid](
        expert_outputs,
        layer.w2_bias,
        batch.topk_weights,
        batch.topk_ids,
        batch.expert_map,
        out,
        HIDDEN=sizes.hidden,
        NUM_EXPERTS=sizes.num_experts,
        TOPK=sizes.topk,
        TILE=_VECTOR_TILE,
    )
