"""The 4-bit cache's rotation and its two writes, in Triton. codec.py and reference.py say what each computes."""

import triton
import triton.language as tl

from attention_backends.kernels import e4m3_triton
from attention_backends.kernels.e4m3 import FP8_MAX
from attention_backends.kernels.int4 import layout
from attention_backends.kernels.triton_attention.arguments import Cache, Heads

# A kernel may read only a global that is a `constexpr`.
_FIRST_SLOTS = tl.constexpr(layout.FIRST_SLOTS)
_LAG = tl.constexpr(layout.LAG)
_SLOTS_PER_FP16_ROW = tl.constexpr(layout.SLOTS_PER_FP16_ROW)
_LARGEST = tl.constexpr(layout.LARGEST)
_FP8_MAX = tl.constexpr(FP8_MAX)
_NUM_GRIDS = tl.constexpr(len(layout.PEAK_STEPS))
_FEWEST_STEPS = tl.constexpr(layout.PEAK_STEPS[0])
_BETWEEN_STEPS = tl.constexpr(layout.PEAK_STEPS[1] - layout.PEAK_STEPS[0])
_ROUNDER = tl.constexpr(1.5 * 2**23)  # A float32 of this size has no fraction, so adding it rounds, ties to even.


@triton.jit
def _rotated(vector: tl.tensor) -> tl.tensor:
    """Each pass puts the sums of neighbours in the first half, and their differences in the second."""
    SIZE: tl.constexpr = vector.shape[0]
    for bit in tl.static_range(16):
        if 1 << bit < SIZE:
            even, odd = vector.reshape(SIZE // 2, 2).split()
            vector = tl.join(even + odd, even - odd).trans().reshape(SIZE)
    return vector * SIZE**-0.5


@triton.jit
def _head_pointer(tensor: Heads, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return tensor.ptr + token * tensor.token_stride + head * tensor.head_stride


@triton.jit
def rotate_kernel(source: Heads, target: Heads, SIZE: tl.constexpr) -> None:
    """Both are [tokens, heads, SIZE], and may be the same. The grid is [tokens, heads]."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64)
    channel = tl.arange(0, SIZE)
    vector = tl.load(_head_pointer(source, token, head) + channel).to(tl.float32)
    tl.store(_head_pointer(target, token, head) + channel, _rotated(vector))


@triton.jit
def _to_fp16(values: tl.tensor) -> tl.tensor:
    return tl.clamp(tl.where(values == values, values, 0.0), -_LARGEST, _LARGEST).to(tl.float16)


@triton.jit(do_not_specialize_on_alignment=["slots_ptr"])
def write_recent_kernel(
    recent: Cache,
    first: Heads,
    second: Heads,
    slots_ptr: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
) -> None:
    """The grid is [tokens, key heads]."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64)
    slot = tl.load(slots_ptr + token).to(tl.int64)
    if slot < 0:
        return
    first_channel = tl.arange(0, HEAD_SIZE)
    second_channel = tl.arange(0, ROPE_SIZE if ROPE_SIZE else HEAD_SIZE)
    first_part = tl.load(_head_pointer(first, token, head) + first_channel).to(tl.float32)
    second_part = tl.load(_head_pointer(second, token, head) + second_channel).to(tl.float32)
    if ROPE_SIZE:
        first_part = _rotated(first_part)
    else:
        second_part = _rotated(second_part)
    head_ptr = recent.ptr + slot // BLOCK_SIZE * recent.block_stride + head * recent.head_stride
    row_ptr = head_ptr + slot % BLOCK_SIZE * recent.slot_stride
    tl.store(row_ptr + first_channel, _to_fp16(first_part))
    tl.store(row_ptr + HEAD_SIZE + second_channel, _to_fp16(second_part))


@triton.jit
def _codes(vectors: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return tl.clamp(vectors * factor, -8.0, 7.0) + _ROUNDER - _ROUNDER


@triton.jit
def _best_grid(vector_ptr: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The factor that turns the vector into its codes, and their scale."""
    vector = tl.load(vector_ptr + tl.arange(0, SIZE)).to(tl.float32)
    lowest = tl.min(vector)
    highest = tl.max(vector)
    peak = tl.where(-lowest >= highest, lowest, highest)
    grid = tl.arange(0, _NUM_GRIDS)
    factors = tl.where(peak == 0, 0.0, tl.div_rn(-(grid * _BETWEEN_STEPS + _FEWEST_STEPS), peak))
    codes = _codes(vector[None, :], factors[:, None])
    overlaps = tl.sum(codes * vector[None, :], 1)
    is_best = grid == tl.argmax(overlaps * overlaps / tl.maximum(tl.sum(codes * codes, 1), 1.0), 0)
    scale = tl.sum(vector * vector) / tl.sum(tl.where(is_best, overlaps, 0.0))
    return tl.sum(tl.where(is_best, factors, 0.0)), _to_fp16(scale)


@triton.jit
def _encode(
    row_ptr: tl.tensor, codes_ptr: tl.tensor, scales_ptr: tl.tensor, HEAD_SIZE: tl.constexpr, ROPE_SIZE: tl.constexpr
) -> None:
    NIBBLE_BYTES: tl.constexpr = HEAD_SIZE // 2 if ROPE_SIZE else HEAD_SIZE
    low_factor, first_scale = _best_grid(row_ptr, HEAD_SIZE)
    if ROPE_SIZE:
        high_factor = low_factor
        rope = tl.load(row_ptr + HEAD_SIZE + tl.arange(0, ROPE_SIZE)).to(tl.float32)
        second_scale = tl.div_rn(tl.max(tl.abs(rope)), _FP8_MAX).to(tl.float16)
        rope_codes = e4m3_triton.encode(tl.div_rn(rope, second_scale.to(tl.float32)))
        tl.store(codes_ptr + NIBBLE_BYTES + tl.arange(0, ROPE_SIZE), rope_codes)
    else:
        high_factor, second_scale = _best_grid(row_ptr + HEAD_SIZE, HEAD_SIZE)
    byte = tl.arange(0, NIBBLE_BYTES)
    low = _codes(tl.load(row_ptr + byte).to(tl.float32), low_factor).to(tl.int32)
    high = _codes(tl.load(row_ptr + NIBBLE_BYTES + byte).to(tl.float32), high_factor).to(tl.int32)
    tl.store(codes_ptr + byte, (low & 15 | high << 4).to(tl.uint8))
    tl.store(scales_ptr, first_scale)
    tl.store(scales_ptr + 1, second_scale)


@triton.jit
def _request_of(token: tl.tensor, query_start_loc_ptr: tl.tensor, num_requests: tl.tensor) -> tl.tensor:
    """By bisection: the last request that starts at or before the token."""
    low = tl.zeros_like(num_requests)
    high = num_requests
    while high - low > 1:
        middle = (low + high) // 2
        has_started = tl.load(query_start_loc_ptr + middle) <= token
        low = tl.where(has_started, middle, low)
        high = tl.where(has_started, high, middle)
    return low


@triton.jit(
    do_not_specialize=["table_stride", "num_requests"],
    do_not_specialize_on_alignment=["slots_ptr", "query_start_loc_ptr", "seq_lens_ptr", "recent_table_ptr"],
)
def pack_kernel(
    packed: Cache,
    recent: Cache,
    slots_ptr: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    recent_table_ptr: tl.tensor,
    table_stride: tl.tensor,
    num_requests: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    RECENT_BLOCK_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
) -> None:
    """`packed` has the strides of its codes. The grid is [tokens, key heads]."""
    CODE_BYTES: tl.constexpr = HEAD_SIZE // 2 + ROPE_SIZE if ROPE_SIZE else HEAD_SIZE
    ROW_SIZE: tl.constexpr = HEAD_SIZE + (ROPE_SIZE if ROPE_SIZE else HEAD_SIZE)
    token = tl.program_id(0)
    head = tl.program_id(1).to(tl.int64)
    slot = tl.load(slots_ptr + token).to(tl.int64)
    if (slot < 0) | (token >= tl.load(query_start_loc_ptr + num_requests)):
        return
    request = _request_of(token, query_start_loc_ptr, num_requests)
    position = tl.load(seq_lens_ptr + request) - (tl.load(query_start_loc_ptr + request + 1) - token)
    source = tl.where(position < _FIRST_SLOTS, tl.maximum(position, 0) // _SLOTS_PER_FP16_ROW, position - _LAG)
    source_id = tl.load(recent_table_ptr + request.to(tl.int64) * table_stride + source // RECENT_BLOCK_SIZE)
    row_ptr = recent.ptr + source_id.to(tl.int64) * recent.block_stride + head * recent.head_stride
    row_ptr += source % RECENT_BLOCK_SIZE * recent.slot_stride

    head_ptr = packed.ptr + slot // BLOCK_SIZE * packed.block_stride + head * packed.head_stride
    codes_ptr = head_ptr + slot % BLOCK_SIZE * CODE_BYTES
    scales_ptr = (head_ptr + BLOCK_SIZE * CODE_BYTES).to(tl.pointer_type(tl.float16)) + slot % BLOCK_SIZE * 2
    if position < _FIRST_SLOTS:
        place = tl.arange(0, HEAD_SIZE // 2)
        is_in_slot = place < CODE_BYTES // 2
        channel = tl.maximum(position, 0) % _SLOTS_PER_FP16_ROW * (CODE_BYTES // 2) + place
        quarter = tl.load(row_ptr + channel, mask=is_in_slot & (channel < ROW_SIZE), other=0)
        tl.store(codes_ptr.to(tl.pointer_type(tl.float16)) + place, quarter, mask=is_in_slot)
        tl.store(scales_ptr + tl.arange(0, 2), 0.0)
    else:
        _encode(row_ptr, codes_ptr, scales_ptr, HEAD_SIZE, ROPE_SIZE)
