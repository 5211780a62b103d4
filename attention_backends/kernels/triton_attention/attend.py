"""The attention kernel. It serves GQA's decode and prefill, and MLA's decode."""

from typing import NamedTuple

import triton
import triton.language as tl

from attention_backends.kernels.e4m3_triton import decode
from attention_backends.kernels.triton_attention import products, softmax
from attention_backends.kernels.triton_attention.arguments import Cache, Config, Heads, Partials, Rows, Scales
from attention_backends.kernels.triton_attention.rows import fp16_query, rows_of, store_result
from attention_backends.kernels.triton_attention.splits import Split, find_split


class Span(NamedTuple):
    """The positions of a split."""

    begin: tl.tensor  # A multiple of POSITIONS.
    end: tl.tensor
    oldest: tl.tensor  # The first position in the window of any row. The blocks before it may have been freed.


@triton.jit
def _span_of(split: Split, num_cached: tl.tensor, query_len: tl.tensor, config: Config) -> Span:
    oldest = 0
    if config.WINDOW:
        oldest = tl.maximum(num_cached + split.first_row // config.GROUP + 1 - config.WINDOW, 0)
    tile_begin = oldest // config.POSITIONS * config.POSITIONS
    tile_end = num_cached + tl.minimum(tl.cdiv(split.first_row + config.ROWS, config.GROUP), query_len)
    steps_per_split = tl.cdiv(tl.maximum(tile_end - tile_begin, 0), split.num_splits * config.POSITIONS)
    split_len = steps_per_split * config.POSITIONS
    begin = tile_begin + split.number * split_len
    return Span(begin, tl.minimum(begin + split_len, tile_end), oldest)


@triton.jit
def _load_block_ids(table_ptr: tl.tensor, position: tl.tensor, end: tl.tensor, config: Config) -> tl.tensor:
    return tl.load(table_ptr + position.to(tl.uint32) // config.BLOCK_SIZE, mask=position < end, other=0)


@triton.jit
def _as_fp16(codes: tl.tensor) -> tl.tensor:
    if codes.dtype == tl.float16:
        return codes
    else:
        return decode(codes)


@triton.jit
def read_and_score(
    slot_ptrs: tl.tensor, is_live: tl.tensor, query_parts: tl.tuple, config: Config
) -> tuple[tl.tensor, tl.tuple]:
    """The scores of one step's positions, and their values for each part of the head. The slots are FP8 or FP16."""
    HEAD_SIZE: tl.constexpr = config.HEAD_SIZE
    PART_SIZE: tl.constexpr = config.PART_SIZE
    scores = products.zeros(config.POSITIONS, config)
    values: tl.tuple = ()
    for first in tl.static_range(0, HEAD_SIZE, PART_SIZE):
        codes = products.load_codes(slot_ptrs + first, is_live, HEAD_SIZE - first, PART_SIZE)
        keys = _as_fp16(products.arrange_keys(codes, config))
        scores = products.add_scores(scores, query_parts[first // PART_SIZE], keys, config)
        if not config.ROPE_SIZE:  # MLA's latent is both the key and the value.
            codes = products.load_codes(slot_ptrs + HEAD_SIZE + first, is_live, HEAD_SIZE - first, PART_SIZE)
        values += (_as_fp16(products.arrange_values(codes, config)),)
    if config.ROPE_SIZE:
        codes = products.load_codes(slot_ptrs + HEAD_SIZE, is_live, config.ROPE_SIZE, config.ROPE_SIZE)
        rope = _as_fp16(products.arrange_keys(codes, config))
        scores = products.add_scores(scores, query_parts[len(values)], rope, config)
    return scores, values


@triton.jit
def _is_visible(position: tl.tensor, num_cached: tl.tensor, rows: Rows, config: Config) -> tl.tensor:
    """For each row and position. A row sees the positions up to its own token's, within the window."""
    token_at_position = (position - num_cached).expand_dims(config.ROW_AXIS)
    own_token = rows.numbers // config.GROUP
    is_visible = token_at_position <= own_token
    if config.WINDOW:
        is_visible &= token_at_position > own_token - config.WINDOW
    return is_visible


@triton.jit(
    do_not_specialize=["block_table_stride", "num_requests", "min_query_len", "max_query_len", "spare_programs"],
    do_not_specialize_on_alignment=["query_start_loc_ptr", "seq_lens_ptr", "block_table_ptr"],
)
def attend_kernel(
    query: Heads,
    query_rope: Heads,
    cache: Cache,
    scales: Scales,
    out: Heads,
    lse_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    partials: Partials,
    config: Config,
    # These change from step to step. They are not in a tuple, so that Triton does not specialize on them.
    query_start_loc_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    block_table_ptr: tl.tensor,
    block_table_stride: tl.tensor,
    num_requests: tl.tensor,
    min_query_len: tl.tensor,
    max_query_len: tl.tensor,
    spare_programs: tl.tensor,
) -> None:
    """out = softmax(scales.softmax * query . key) . value, causally, over one split under one key head.

    query, out       [tokens, heads, HEAD_SIZE], 16 bits
    query_rope       [tokens, heads, ROPE_SIZE] for MLA, and None for GQA
    cache            [blocks, KV_HEADS, BLOCK_SIZE, slot size]. GQA's slot is a key and then a value. MLA's is a latent,
                     which is both, and then the key's rotary part.
    lse              float32 [tokens, heads], or None: the logarithm of each softmax's denominator
    sinks            [heads], or None: one more score in each head's softmax, with a value of zero
    query_start_loc  int32 [requests + 1]
    seq_lens         int32 [requests], the new tokens included
    block_table      int32 [requests, blocks]

    The grid is [programs * KV_HEADS], and `find_split` gives each program its work. A tile with several splits leaves
    its result in `partials`, for `merge_kernel`.
    """
    split = find_split(
        query_start_loc_ptr,
        seq_lens_ptr,
        partials.records_ptr,
        num_requests,
        min_query_len,
        max_query_len,
        spare_programs,
        config,
    )
    if split.num_splits == 0:
        return
    rows, query_len = rows_of(split, query_start_loc_ptr, config)
    num_cached = tl.load(seq_lens_ptr + split.request) - query_len
    span = _span_of(split, num_cached, query_len, config)

    query_parts, query_unit = fp16_query(query, query_rope, rows, config)
    score_factor = query_unit * (scales.softmax * tl.load(scales.key_ptr))

    head_ptr = cache.ptr + rows.kv_head.to(tl.int64) * cache.head_stride
    table_ptr = block_table_ptr + split.request.to(tl.int64) * block_table_stride
    lane = tl.arange(0, config.POSITIONS)
    # Block ids are read a step ahead, so that no read of the cache waits for its address.
    block_ids = _load_block_ids(table_ptr, span.begin + lane, span.end, config)
    state = softmax.empty_state(config)
    if sinks_ptr is not None:
        sinks = tl.load(sinks_ptr + rows.kv_head * config.GROUP + rows.numbers % config.GROUP).to(tl.float32)
        state = softmax.start_with_sinks(state, sinks, split.number == 0, config)
    # Hoisted out of the loop, the addresses of the operands in shared memory would fill the registers.
    for start in tl.range(span.begin, span.end, config.POSITIONS, disable_licm=True):
        position = start + lane
        is_live = position < span.end
        if config.WINDOW:
            is_live &= position >= span.oldest
        block_ptrs = head_ptr + block_ids.to(tl.int64) * cache.block_stride
        slot_ptrs = block_ptrs + position.to(tl.uint32) % config.BLOCK_SIZE * cache.slot_stride
        block_ids = _load_block_ids(table_ptr, position + config.POSITIONS, span.end, config)

        scores, values = read_and_score(slot_ptrs, is_live, query_parts, config)
        is_visible = _is_visible(position, num_cached, rows, config)
        logits = tl.where(is_visible, softmax.to_logits(scores, score_factor, config.SOFT_CAP), -float("inf"))
        state = softmax.add_positions(state, logits, values, config)

    store_result(state, tl.load(scales.value_ptr), out, lse_ptr, partials, split, rows, config)
