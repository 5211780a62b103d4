"""The kernel that merges the partials of the tiles that had several splits."""

import math

import torch
import triton
import triton.language as tl

from attention_backends.kernels.triton_attention.arguments import Heads, Partials, Rows, heads_of, row_pointers
from attention_backends.kernels.triton_attention.softmax import LOWEST_LOGIT, to_natural_log
from attention_backends.kernels.triton_attention.splits import (
    RECORD_FIRST_PARTIAL,
    RECORD_FIRST_ROW,
    RECORD_NUM_SPLITS,
    RECORD_REQUEST,
    record_pointer,
)

# A program reads _TERMS numbers at a time: a few splits of many elements, or many splits of a few. The number of splits
# is its depth.
_TERMS = tl.constexpr(2048)
_SHALLOW = tl.constexpr(4)
_DEEP = tl.constexpr(64)
_DEEP_ABOVE = 48  # The deep merge is used where there is room for more partials than this for each tile.


@triton.jit
def _merge_elements(
    partials: Partials,
    query_start_loc_ptr: tl.tensor,
    out: Heads,
    lse_ptr: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    ELEMENTS: tl.constexpr = _TERMS // DEPTH
    kv_head = tl.program_id(1)
    record_ptr = record_pointer(partials.records_ptr, tl.program_id(2))
    request = tl.load(record_ptr + RECORD_REQUEST)
    first_row = tl.load(record_ptr + RECORD_FIRST_ROW)
    first_partial = tl.load(record_ptr + RECORD_FIRST_PARTIAL)
    num_splits = tl.load(record_ptr + RECORD_NUM_SPLITS)
    num_records = tl.load(partials.records_ptr)
    if tl.program_id(2) >= num_records:
        return
    first_token = tl.load(query_start_loc_ptr + request)
    query_len = tl.load(query_start_loc_ptr + request + 1) - first_token
    num_rows = tl.minimum(query_len * GROUP - first_row, ROWS)
    element = tl.program_id(0) * ELEMENTS + tl.arange(0, ELEMENTS)[None, :]  # Of the tile's [ROWS, HEAD_SIZE].
    row = element // HEAD_SIZE
    is_real = row < num_rows

    # Each of the DEPTH lanes keeps a running softmax of its own, over every DEPTH-th split.
    lane_max = tl.full([DEPTH, ELEMENTS], LOWEST_LOGIT, tl.float32)
    lane_weight_sum = tl.zeros([DEPTH, ELEMENTS], tl.float32)
    lane_total = tl.zeros([DEPTH, ELEMENTS], tl.float32)
    for first_split in range(0, num_splits, DEPTH):
        split = first_split + tl.arange(0, DEPTH)[:, None]
        partial_row = ((first_partial + split) * KV_HEADS + kv_head) * ROWS
        log_sum_ptrs = partials.log_sums_ptr + partial_row + row
        is_read = is_real & (split < num_splits)
        log_sum = tl.load(log_sum_ptrs, mask=is_read, other=LOWEST_LOGIT)
        partial = tl.load(partials.out_ptr + partial_row * HEAD_SIZE + element, mask=is_read, other=0)
        new_max = tl.maximum(lane_max, log_sum)
        weight = tl.exp2(log_sum - new_max)
        rescale = tl.exp2(lane_max - new_max)
        lane_max = new_max
        lane_weight_sum = lane_weight_sum * rescale + weight
        lane_total = lane_total * rescale + partial * weight

    max_log_sum = tl.max(lane_max, 0, keep_dims=True)
    lane_weight = tl.exp2(lane_max - max_log_sum)
    weight_sum = tl.sum(lane_weight_sum * lane_weight, 0, keep_dims=True)
    result = tl.sum(lane_total * lane_weight, 0, keep_dims=True) / weight_sum
    rows = Rows(first_token, kv_head, first_row + row, is_real)
    tl.store(row_pointers(out, rows, GROUP) + element % HEAD_SIZE, result, mask=is_real)
    if lse_ptr is not None:
        lse_ptrs = row_pointers(Heads(lse_ptr, KV_HEADS * GROUP, 1), rows, GROUP)
        lse = to_natural_log(max_log_sum + tl.log2(weight_sum))
        tl.store(lse_ptrs, lse, mask=is_real & (element % HEAD_SIZE == 0))


@triton.jit(do_not_specialize=["depth"], do_not_specialize_on_alignment=["query_start_loc_ptr"])
def merge_kernel(
    partials: Partials,
    query_start_loc_ptr: tl.tensor,
    out: Heads,
    lse_ptr: tl.tensor,
    depth: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """out = sum(weight * partial) / sum(weight) over a tile's splits, with weight = 2^log_sum. lse = ln(sum(weight)).

    out  [tokens, heads, HEAD_SIZE]
    lse  float32 [tokens, heads], or None

    The grid is [runs of a tile's elements, KV_HEADS, records]. Both depths are in one build, so that no batch has to
    wait for the compiler.
    """
    if depth == _DEEP:
        _merge_elements(partials, query_start_loc_ptr, out, lse_ptr, KV_HEADS, GROUP, HEAD_SIZE, ROWS, _DEEP)
    else:
        _merge_elements(partials, query_start_loc_ptr, out, lse_ptr, KV_HEADS, GROUP, HEAD_SIZE, ROWS, _SHALLOW)


def merge(
    partials: Partials,
    query_start_loc: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    max_tiles: int,
    max_real_rows: int,
) -> None:
    """There are at most `max_tiles` tiles under a key head, and none has more than `max_real_rows` real rows."""
    max_partials, kv_heads, rows, head_size = partials.out_ptr.shape
    max_records = len(partials.records_ptr) - 1
    # Few tiles have many splits each, and many tiles have few.
    depth = _DEEP.value if max_partials > _DEEP_ABOVE * max_tiles else _SHALLOW.value
    programs_per_tile = math.ceil(max_real_rows * head_size * depth / _TERMS.value)
    merge_kernel[programs_per_tile, kv_heads, min(max_tiles, max_records)](
        partials,
        query_start_loc,
        heads_of(out),
        lse,
        depth,
        KV_HEADS=kv_heads,
        GROUP=out.shape[1] // kv_heads,
        HEAD_SIZE=head_size,
        ROWS=rows,
    )
