"""Attention over the 4-bit cache in Triton, from the parts of the FP8 kernel. Its words mean the same here."""

import triton
import triton.language as tl

from attention_backends.kernels import e4m3_triton
from attention_backends.kernels.int4 import layout
from attention_backends.kernels.int4.cuda_codes import widen
from attention_backends.kernels.triton_attention import products, softmax
from attention_backends.kernels.triton_attention.arguments import Cache, Config, Heads, Partials, Rows
from attention_backends.kernels.triton_attention.attend import read_and_score
from attention_backends.kernels.triton_attention.rows import fp16_query, rows_of, store_result
from attention_backends.kernels.triton_attention.softmax import SoftmaxState
from attention_backends.kernels.triton_attention.splits import find_split

_RECENT_TOKENS = tl.constexpr(layout.RECENT_TOKENS)
_FIRST_TOKENS = tl.constexpr(layout.FIRST_TOKENS)
_FIRST_SLOTS = tl.constexpr(layout.FIRST_SLOTS)
_LAG = tl.constexpr(layout.LAG)
_SLOTS_PER_FP16_ROW = tl.constexpr(layout.SLOTS_PER_FP16_ROW)


@triton.jit
def _score_codes(nibbles: tl.tuple, query_parts: tl.tuple, config: Config) -> tl.tensor:
    """`nibbles` has a tensor of [POSITIONS, PART_SIZE] for each part of the slot."""
    PARTS: tl.constexpr = len(nibbles)
    scores = products.zeros(config.POSITIONS, config)
    for part in tl.static_range(PARTS):
        keys = products.arrange_keys(nibbles[part], config)
        scores = products.add_scores(scores, query_parts[part], widen(keys, 0), config)
        if config.ROPE_SIZE:
            scores = products.add_scores(scores, query_parts[PARTS + part], widen(keys, 4), config)
    return scores


@triton.jit
def _value_codes(nibbles: tl.tuple, config: Config) -> tl.tuple:
    """Arranged, in FP16, for each part of the head. MLA's latent is both the key and the value."""
    lows: tl.tuple = ()
    highs: tl.tuple = ()
    for part in tl.static_range(len(nibbles)):
        values = products.arrange_values(nibbles[part], config)
        highs += (widen(values, 4),)
        if config.ROPE_SIZE:
            lows += (widen(values, 0),)
    return lows + highs


@triton.jit
def _read_packed_and_score(
    slot_ptrs: tl.tensor, scale_ptrs: tl.tensor, is_live: tl.tensor, query_parts: tl.tuple, config: Config
) -> tuple[tl.tensor, tl.tuple, tl.tensor]:
    """The scores of one step's slots, and their values' codes and scales."""
    NIBBLE_BYTES: tl.constexpr = config.HEAD_SIZE // 2 if config.ROPE_SIZE else config.HEAD_SIZE
    scale_bits = tl.load(scale_ptrs, mask=is_live, other=0).expand_dims(config.ROW_AXIS)
    first_scales = scale_bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    second_scales = (scale_bits >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    nibbles: tl.tuple = ()
    for first in tl.static_range(0, NIBBLE_BYTES, config.PART_SIZE):
        nibbles += (products.load_codes(slot_ptrs + first, is_live, config.PART_SIZE, config.PART_SIZE),)
    scores = _score_codes(nibbles, query_parts, config) * first_scales
    if config.ROPE_SIZE:
        rope_codes = products.load_codes(slot_ptrs + NIBBLE_BYTES, is_live, config.ROPE_SIZE, config.ROPE_SIZE)
        rope = e4m3_triton.decode(products.arrange_keys(rope_codes, config))
        rope_scores = products.add_scores(
            products.zeros(config.POSITIONS, config), query_parts[2 * len(nibbles)], rope, config
        )
        scores += rope_scores * second_scales
    return scores, _value_codes(nibbles, config), first_scales if config.ROPE_SIZE else second_scales


@triton.jit
def _add_packed(
    state: SoftmaxState,
    query_parts: tl.tuple,
    score_factor: tl.tensor,
    packed: Cache,
    table_ptr: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    own_position: tl.tensor,
    rows: Rows,
    config: Config,
) -> SoftmaxState:
    """Takes in the slots from `begin` to `end`. A step lies within one block."""
    head_ptr = packed.ptr + rows.kv_head.to(tl.int64) * packed.head_stride
    lane = tl.arange(0, config.POSITIONS)
    # Block ids are read a step ahead, so that no read of the cache waits for its address.
    block_id = tl.load(table_ptr + begin // config.BLOCK_SIZE, mask=begin < end, other=0)
    for start in tl.range(begin, end, config.POSITIONS, disable_licm=True):
        slot = start + lane
        is_live = (slot >= _FIRST_SLOTS) & (slot < end)
        block_ptr = head_ptr + block_id.to(tl.int64) * packed.block_stride
        place = tl.cast(start, tl.int32) % config.BLOCK_SIZE + lane
        scales_ptr = (block_ptr + config.BLOCK_SIZE * packed.slot_stride).to(tl.pointer_type(tl.int32))
        next_start = start + config.POSITIONS
        block_id = tl.load(table_ptr + next_start // config.BLOCK_SIZE, mask=next_start < end, other=0)

        slot_ptrs = block_ptr + place * packed.slot_stride
        scores, codes, scales = _read_packed_and_score(slot_ptrs, scales_ptr + place, is_live, query_parts, config)
        position = (slot - _LAG).expand_dims(config.ROW_AXIS)
        is_visible = (position >= _FIRST_TOKENS) & (position <= own_position - _RECENT_TOKENS)
        logits = tl.where(is_visible, softmax.to_logits(scores, score_factor, 0), -float("inf"))
        state = softmax.add_scaled_positions(state, logits, codes, scales, config)
    return state


@triton.jit
def _add_fp16_rows(
    state: SoftmaxState,
    query_parts: tl.tuple,
    score_factor: tl.tensor,
    first_ptr: tl.tensor,
    first_stride: tl.tensor,
    recent: Cache,
    recent_table_ptr: tl.tensor,
    oldest: tl.tensor,
    end: tl.tensor,
    own_position: tl.tensor,
    rows: Rows,
    config: Config,
) -> SoftmaxState:
    """Takes in the recent positions from `oldest` to `end`, and in the lanes just before them, the first tokens."""
    RECENT_BLOCK_SIZE: tl.constexpr = config.BLOCK_SIZE // _SLOTS_PER_FP16_ROW
    head_ptr = recent.ptr + rows.kv_head.to(tl.int64) * recent.head_stride
    lane = tl.arange(0, config.POSITIONS)
    for start in tl.range(oldest - _FIRST_TOKENS, end, config.POSITIONS, num_stages=1, disable_licm=True):
        is_first = start + lane < oldest
        position = tl.where(is_first, lane, start + lane)
        is_live = position < tl.where(is_first, end - _RECENT_TOKENS, end)
        block_ids = tl.load(recent_table_ptr + position // RECENT_BLOCK_SIZE, mask=is_live & ~is_first, other=0)
        recent_ptrs = head_ptr + block_ids.to(tl.int64) * recent.block_stride
        recent_ptrs += position % RECENT_BLOCK_SIZE * recent.slot_stride
        row_ptrs = tl.where(is_first, first_ptr + position * first_stride, recent_ptrs)

        scores, values = read_and_score(row_ptrs, is_live, query_parts, config)
        age = own_position - position.expand_dims(config.ROW_AXIS)
        is_recent = (age >= 0) & (age < _RECENT_TOKENS)
        is_visible = tl.where(is_first.expand_dims(config.ROW_AXIS), age >= _RECENT_TOKENS, is_recent)
        logits = tl.where(is_visible, softmax.to_logits(scores, score_factor, 0), -float("inf"))
        state = softmax.add_positions(state, logits, values, config)
    return state


@triton.jit(
    do_not_specialize=[
        "block_table_stride",
        "recent_table_stride",
        "num_requests",
        "min_query_len",
        "max_query_len",
        "spare_programs",
    ],
    do_not_specialize_on_alignment=["query_start_loc_ptr", "seq_lens_ptr", "block_table_ptr", "recent_table_ptr"],
)
def attend_int4_kernel(
    query: Heads,
    query_rope: Heads,
    packed: Cache,
    recent: Cache,
    softmax_scale: tl.tensor,
    out: Heads,
    partials: Partials,
    config: Config,
    query_start_loc_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    block_table_ptr: tl.tensor,
    block_table_stride: tl.tensor,
    recent_table_ptr: tl.tensor,
    recent_table_stride: tl.tensor,
    num_requests: tl.tensor,
    min_query_len: tl.tensor,
    max_query_len: tl.tensor,
    spare_programs: tl.tensor,
) -> None:
    """As `attend_kernel`, over layout.py's two caches. MLA's query has been rotated, and `out` is left rotated.

    `packed` has the strides of its codes. A tile's splits share its packed slots, and the last takes the FP16 rows too.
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
    own_position = num_cached + rows.numbers // config.GROUP
    tile_begin = num_cached + split.first_row // config.GROUP
    tile_end = num_cached + tl.minimum(tl.cdiv(split.first_row + config.ROWS, config.GROUP), query_len)
    query_parts, query_unit = fp16_query(query, query_rope, rows, config)
    score_factor = query_unit * softmax_scale
    table_ptr = block_table_ptr + split.request.to(tl.int64) * block_table_stride

    # The FP16 rows count as many slots as have their bytes, so that the last split gets fewer packed ones.
    slots_end = tile_end - _RECENT_TOKENS + _LAG
    work = tl.maximum(slots_end, 0) + _RECENT_TOKENS * _SLOTS_PER_FP16_ROW
    split_len = tl.cdiv(work, split.num_splits * config.POSITIONS) * config.POSITIONS
    begin = split.number * split_len
    end = tl.minimum(begin + split_len, slots_end)
    state = softmax.empty_state(config)
    state = _add_packed(state, query_parts, score_factor, packed, table_ptr, begin, end, own_position, rows, config)

    if split.number == split.num_splits - 1:
        first_block_ptr = packed.ptr + tl.load(table_ptr).to(tl.int64) * packed.block_stride
        first_ptr = (first_block_ptr + rows.kv_head.to(tl.int64) * packed.head_stride).to(tl.pointer_type(tl.float16))
        state = _add_fp16_rows(
            state,
            query_parts,
            score_factor,
            first_ptr,
            packed.slot_stride * (_SLOTS_PER_FP16_ROW // 2),
            recent,
            recent_table_ptr + split.request.to(tl.int64) * recent_table_stride,
            tl.maximum(tile_begin + 1 - _RECENT_TOKENS, 0),
            tile_end,
            own_position,
            rows,
            config,
        )
    store_result(state, 1.0, out, None, partials, split, rows, config)
