"""The write of new keys and values into an FP8 cache."""

import torch
import triton
import triton.language as tl

from attention_backends.kernels.e4m3_triton import encode
from attention_backends.kernels.triton_attention.arguments import Cache, Heads, cache_of, heads_of


@triton.jit
def _store_codes(
    codes_ptr: tl.tensor,
    source: Heads,
    scale_ptr: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    source_ptr = source.ptr + token * source.token_stride + head * source.head_stride
    channel = tl.arange(0, PADDED_SIZE)
    values = tl.load(source_ptr + channel, mask=channel < SIZE, other=0).to(tl.float32)
    tl.store(codes_ptr + channel, encode(tl.div_rn(values, tl.load(scale_ptr))), mask=channel < SIZE)


@triton.jit(do_not_specialize_on_alignment=["slots_ptr"])
def write_kernel(
    cache: Cache,
    key: Heads,
    value: Heads,
    slots_ptr: tl.tensor,
    key_scale_ptr: tl.tensor,
    value_scale_ptr: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    """A token's slot = the codes of key / key_scale, and then those of value / value_scale.

    cache  [blocks, key heads, BLOCK_SIZE, KEY_SIZE + VALUE_SIZE]
    key    [tokens, key heads, KEY_SIZE]
    value  [tokens, key heads, VALUE_SIZE]
    slots  [tokens]: block id * BLOCK_SIZE + the place in the block. A negative slot is padding.

    The grid is [tokens, key heads].
    """
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64)
    slot = tl.load(slots_ptr + token).to(tl.int64)
    if slot < 0:
        return
    head_ptr = cache.ptr + slot // BLOCK_SIZE * cache.block_stride + head * cache.head_stride
    slot_ptr = head_ptr + slot % BLOCK_SIZE * cache.slot_stride
    _store_codes(slot_ptr, key, key_scale_ptr, token, head, KEY_SIZE, PADDED_SIZE)
    _store_codes(slot_ptr + KEY_SIZE, value, value_scale_ptr, token, head, VALUE_SIZE, PADDED_SIZE)


def write(
    cache: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    slots: torch.Tensor,
    k_scale: torch.Tensor,
    v_scale: torch.Tensor,
) -> None:
    """As GQA's reference, with the scales on the device. MLA passes its latent and its shorter rotary part."""
    _, kv_heads, block_size, _ = cache.shape
    num_tokens = min(len(slots), len(key))  # Either may be padded.
    key_size = key.shape[2]
    value_size = value.shape[2]
    write_kernel[num_tokens, kv_heads](
        cache_of(cache.view(torch.uint8)),
        heads_of(key),
        heads_of(value),
        slots,
        k_scale,
        v_scale,
        BLOCK_SIZE=block_size,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        PADDED_SIZE=triton.next_power_of_2(max(key_size, value_size)),
        num_warps=1,
    )
