"""The attention kernel. It serves GQA's decode and prefill, and MLA's decode."""

from typing import NamedTuple

import triton
import triton.language as tl

from attention_backends.kernels.triton_attention import products, softmax
from attention_backends.kernels.triton_attention.arguments import (
    Cache,
    Config,
    Heads,
    Partials,
    Rows,
    Scales,
    row_pointers,
)
from attention_backends.kernels.triton_attention.softmax import SoftmaxState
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
def _load_query(query: Heads, query_rope: Heads, rows: Rows, channel: tl.tensor, config: Config) -> tl.tuple:
    """A tensor for each part of the head. MLA's rotary part comes last."""
    query_ptrs = row_pointers(query, rows, config.GROUP) + channel
    parts: tl.tuple = ()
    for first in tl.static_range(0, config.HEAD_SIZE, config.PART_SIZE):
        parts += (tl.load(query_ptrs + first, mask=rows.is_real & (channel < config.HEAD_SIZE - first), other=0),)
    if config.ROPE_SIZE:
        rope_ptrs = row_pointers(query_rope, rows, config.GROUP) + tl.arange(0, config.ROPE_SIZE)[:, None]
        parts += (tl.load(rope_ptrs, mask=rows.is_real, other=0),)
    return parts


@triton.jit
def _fp16_unit(parts: tl.tuple) -> tl.tensor:
    """The power of two, in units of which the largest number lies at the top of FP16's range.

    A BF16 number then loses no bit that is worth more than 2^-31 of the largest.
    """
    largest = 0.0
    for part in tl.static_range(len(parts)):
        largest = tl.maximum(largest, tl.max(tl.abs(parts[part].to(tl.float32))))
    exponent = tl.cast(largest, tl.int32, bitcast=True) >> 23
    return (tl.maximum(exponent - 14, 1) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _to_fp16(parts: tl.tuple, unit: tl.tensor, config: Config) -> tl.tuple:
    """The query in multiples of `unit`, as the tensor cores take it."""
    narrowed: tl.tuple = ()
    for part in tl.static_range(len(parts)):
        narrowed += (products.arrange_query((parts[part] * (1 / unit)).to(tl.float16), config),)
    return narrowed


@triton.jit
def _load_block_ids(table_ptr: tl.tensor, position: tl.tensor, end: tl.tensor, config: Config) -> tl.tensor:
    return tl.load(table_ptr + position.to(tl.uint32) // config.BLOCK_SIZE, mask=position < end, other=0)


@triton.jit
def _read_and_score(
    slot_ptrs: tl.tensor, is_live: tl.tensor, query_parts: tl.tuple, config: Config
) -> tuple[tl.tensor, tl.tuple]:
    """The scores of one step's positions, and the codes of their values for each part of the head."""
    HEAD_SIZE: tl.constexpr = config.HEAD_SIZE
    PART_SIZE: tl.constexpr = config.PART_SIZE
    scores = products.zeros(config.POSITIONS, config)
    value_codes: tl.tuple = ()
    for first in tl.static_range(0, HEAD_SIZE, PART_SIZE):
        key_codes = products.load_codes(slot_ptrs + first, is_live, HEAD_SIZE - first, PART_SIZE)
        scores = products.add_scores(scores, query_parts[first // PART_SIZE], key_codes, config)
        if config.ROPE_SIZE:  # MLA's latent is both the key and the value.
            value_codes += (key_codes,)
        else:
            value_codes += (products.load_codes(slot_ptrs + HEAD_SIZE + first, is_live, HEAD_SIZE - first, PART_SIZE),)
    if config.ROPE_SIZE:
        rope_codes = products.load_codes(slot_ptrs + HEAD_SIZE, is_live, config.ROPE_SIZE, config.ROPE_SIZE)
        scores = products.add_scores(scores, query_parts[len(value_codes)], rope_codes, config)
    return scores, value_codes


@triton.jit
def _is_visible(position: tl.tensor, num_cached: tl.tensor, rows: Rows, config: Config) -> tl.tensor:
    """For each row and position. A row sees the positions up to its own token's, within the window."""
    token_at_position = (position - num_cached).expand_dims(config.ROW_AXIS)
    own_token = rows.numbers // config.GROUP
    is_visible = token_at_position <= own_token
    if config.WINDOW:
        is_visible &= token_at_position > own_token - config.WINDOW
    return is_visible


@triton.jit
def _store_result(
    state: SoftmaxState,
    value_scale_ptr: tl.tensor,
    out: Heads,
    lse_ptr: tl.tensor,
    partials: Partials,
    split: Split,
    rows: Rows,
    channel: tl.tensor,
    config: Config,
) -> None:
    """A tile's only split writes the output. One of several writes a partial."""
    denominator = softmax.denominator(state, config)
    factor = tl.load(value_scale_ptr) / denominator
    log_sum = state.max_logit + tl.log2(denominator)
    partial_row = (split.partial * config.KV_HEADS + rows.kv_head) * config.ROWS + rows.numbers - split.first_row
    tl.store(partials.log_sums_ptr + partial_row, log_sum, mask=rows.is_real & (split.num_splits > 1))
    if lse_ptr is not None:
        lse_ptrs = row_pointers(Heads(lse_ptr, config.KV_HEADS * config.GROUP, 1), rows, config.GROUP)
        tl.store(lse_ptrs, softmax.to_natural_log(log_sum), mask=rows.is_real & (split.num_splits == 1))

    for part in tl.static_range(len(state.weighted_values)):
        result = products.restore_channel_order(state.weighted_values[part] * factor, config)
        column = part * config.PART_SIZE + channel
        if split.num_splits == 1:
            out_ptrs = row_pointers(out, rows, config.GROUP) + column
            tl.store(out_ptrs, result, mask=rows.is_real & (column < config.HEAD_SIZE))
        else:
            partial_ptrs = partials.out_ptr + partial_row * config.HEAD_SIZE + column
            tl.store(partial_ptrs, result, mask=rows.is_real & (column < config.HEAD_SIZE))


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
    first_token = tl.load(query_start_loc_ptr + split.request)
    query_len = tl.load(query_start_loc_ptr + split.request + 1) - first_token
    num_cached = tl.load(seq_lens_ptr + split.request) - query_len
    span = _span_of(split, num_cached, query_len, config)

    row_numbers = split.first_row + tl.arange(0, config.ROWS).expand_dims(config.POSITION_AXIS)
    channel = tl.arange(0, config.PART_SIZE).expand_dims(config.ROW_AXIS)
    is_real = row_numbers < query_len * config.GROUP
    kv_head = tl.program_id(0) % config.KV_HEADS
    rows = Rows(first_token, kv_head, row_numbers, is_real)

    stored_query = _load_query(query, query_rope, rows, channel, config)
    query_unit = _fp16_unit(stored_query)
    query_parts = _to_fp16(stored_query, query_unit, config)
    score_factor = query_unit * (scales.softmax * tl.load(scales.key_ptr))

    head_ptr = cache.ptr + kv_head.to(tl.int64) * cache.head_stride
    table_ptr = block_table_ptr + split.request.to(tl.int64) * block_table_stride
    lane = tl.arange(0, config.POSITIONS)
    # Block ids are read a step ahead, so that no read of the cache waits for its address.
    block_ids = _load_block_ids(table_ptr, span.begin + lane, span.end, config)
    state = softmax.empty_state(config)
    if sinks_ptr is not None:
        sinks = tl.load(sinks_ptr + kv_head * config.GROUP + row_numbers % config.GROUP).to(tl.float32)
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

        scores, value_codes = _read_and_score(slot_ptrs, is_live, query_parts, config)
        is_visible = _is_visible(position, num_cached, rows, config)
        logits = tl.where(is_visible, softmax.to_logits(scores, score_factor, config.SOFT_CAP), -float("inf"))
        state = softmax.add_positions(state, logits, value_codes, config)

    _store_result(state, scales.value_ptr, out, lse_ptr, partials, split, rows, channel, config)
