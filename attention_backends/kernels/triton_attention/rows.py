"""A tile's rows: which they are, their queries, and where their results go."""

import triton
import triton.language as tl

from attention_backends.kernels.triton_attention import products, softmax
from attention_backends.kernels.triton_attention.arguments import Config, Heads, Partials, Rows, row_pointers
from attention_backends.kernels.triton_attention.softmax import SoftmaxState
from attention_backends.kernels.triton_attention.splits import Split


@triton.jit
def rows_of(split: Split, query_start_loc_ptr: tl.tensor, config: Config) -> tuple[Rows, tl.tensor]:
    """This program's rows, and the number of new tokens that their request has."""
    first_token = tl.load(query_start_loc_ptr + split.request)
    query_len = tl.load(query_start_loc_ptr + split.request + 1) - first_token
    numbers = split.first_row + tl.arange(0, config.ROWS).expand_dims(config.POSITION_AXIS)
    kv_head = tl.program_id(0) % config.KV_HEADS
    return Rows(first_token, kv_head, numbers, numbers < query_len * config.GROUP), query_len


@triton.jit
def _load_query(query: Heads, query_rope: Heads, rows: Rows, config: Config) -> tl.tuple:
    """A tensor for each part of the head. MLA's rotary part comes last."""
    channel = tl.arange(0, config.PART_SIZE).expand_dims(config.ROW_AXIS)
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
def fp16_query(query: Heads, query_rope: Heads, rows: Rows, config: Config) -> tuple[tl.tuple, tl.tensor]:
    """The query's parts as the tensor cores take them, and the unit that they are multiples of."""
    parts = _load_query(query, query_rope, rows, config)
    unit = _fp16_unit(parts)
    narrowed: tl.tuple = ()
    for part in tl.static_range(len(parts)):
        narrowed += (products.arrange_query((parts[part] * (1 / unit)).to(tl.float16), config),)
    return narrowed, unit


@triton.jit
def store_result(
    state: SoftmaxState,
    value_scale: tl.tensor,
    out: Heads,
    lse_ptr: tl.tensor,
    partials: Partials,
    split: Split,
    rows: Rows,
    config: Config,
) -> None:
    """A tile's only split writes the output. One of several writes a partial."""
    denominator = softmax.denominator(state, config)
    factor = value_scale / denominator
    log_sum = state.max_logit + tl.log2(denominator)
    partial_row = (split.partial * config.KV_HEADS + rows.kv_head) * config.ROWS + rows.numbers - split.first_row
    tl.store(partials.log_sums_ptr + partial_row, log_sum, mask=rows.is_real & (split.num_splits > 1))
    if lse_ptr is not None:
        lse_ptrs = row_pointers(Heads(lse_ptr, config.KV_HEADS * config.GROUP, 1), rows, config.GROUP)
        tl.store(lse_ptrs, softmax.to_natural_log(log_sum), mask=rows.is_real & (split.num_splits == 1))

    channel = tl.arange(0, config.PART_SIZE).expand_dims(config.ROW_AXIS)
    for part in tl.static_range(len(state.weighted_values)):
        result = products.restore_channel_order(state.weighted_values[part] * factor, config)
        column = part * config.PART_SIZE + channel
        if split.num_splits == 1:
            out_ptrs = row_pointers(out, rows, config.GROUP) + column
            tl.store(out_ptrs, result, mask=rows.is_real & (column < config.HEAD_SIZE))
        else:
            partial_ptrs = partials.out_ptr + partial_row * config.HEAD_SIZE + column
            tl.store(partial_ptrs, result, mask=rows.is_real & (column < config.HEAD_SIZE))
