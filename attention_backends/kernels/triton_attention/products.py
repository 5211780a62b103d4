"""Attention's two products, arranged for the tensor cores. Codes are arranged first, and then widened to FP16.

With many rows, the cache is the right operand, and tensors are [ROWS, any]. With few, and always for MLA, the products
are TRANSPOSED: the cache is the left operand, and tensors are [any, ROWS]. The codes are then widened in registers, and
the tensor cores waste no rows.

A sum may run in any order, so the permutations below change no result and cost nothing. They give each thread codes
that lie side by side in shared memory.
"""

import triton
import triton.language as tl

from attention_backends.kernels.triton_attention.arguments import Config

_STRIP = tl.constexpr(64)  # Bytes of a slot that are fetched together. Wider rows would share shared memory's banks.


@triton.jit
def zeros(SIZE: tl.constexpr, config: Config) -> tl.tensor:
    """float32, with SIZE numbers for each row."""
    if config.TRANSPOSED:
        return tl.zeros([SIZE, config.ROWS], tl.float32)
    else:
        return tl.zeros([config.ROWS, SIZE], tl.float32)


@triton.jit
def load_codes(code_ptrs: tl.tensor, is_live: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """[positions, WIDTH], from an address for each position. Channels from COUNT on, and dead positions, are zero."""
    channel = tl.arange(0, WIDTH // _STRIP)[:, None, None] * _STRIP + tl.arange(0, _STRIP)[None, None, :]
    strips = tl.load(code_ptrs[None, :, None] + channel, mask=is_live[None, :, None] & (channel < COUNT), other=0)
    return strips.permute(1, 0, 2).reshape(code_ptrs.shape[0], WIDTH)


@triton.jit
def _permute_channels(x: tl.tensor) -> tl.tensor:
    """For [any, channels]. Four threads share a strip, and each is given 16 neighbouring channels, a pair at a time."""
    return x.reshape(x.shape[0], x.shape[1] // _STRIP, 4, 8, 2).permute(0, 1, 3, 2, 4).reshape(x.shape)


@triton.jit
def _permute_positions(x: tl.tensor) -> tl.tensor:
    """For [positions, any]. Each eight positions take the order 0, 4, 1, 5, 2, 6, 3, 7."""
    return x.reshape(x.shape[0] // 8, 2, 4, x.shape[1]).permute(0, 2, 1, 3).reshape(x.shape)


@triton.jit
def arrange_query(query: tl.tensor, config: Config) -> tl.tensor:
    """Puts the channels of a part of the query in the order that `arrange_keys` gives the keys'."""
    if config.TRANSPOSED:
        return _permute_channels(query.trans()).trans()
    else:
        return query


@triton.jit
def arrange_keys(codes: tl.tensor, config: Config) -> tl.tensor:
    """For [POSITIONS, channels]."""
    if config.TRANSPOSED:
        return _permute_channels(codes)
    else:
        return codes


@triton.jit
def add_scores(scores: tl.tensor, query: tl.tensor, keys: tl.tensor, config: Config) -> tl.tensor:
    """scores + query . keys, over one part of the head."""
    if config.TRANSPOSED:
        return tl.dot(keys, query, scores)
    else:
        return tl.dot(query, keys.trans(), scores)


@triton.jit
def arrange_values(codes: tl.tensor, config: Config) -> tl.tensor:
    """For [POSITIONS, PART_SIZE]. The channels take an order of their own, which `restore_channel_order` undoes."""
    if config.TRANSPOSED:
        PAIRS: tl.constexpr = config.PART_SIZE // config.WARPS // 16  # Of channels, that one thread takes.
        by_thread = _permute_positions(codes).reshape(config.POSITIONS, config.WARPS, 8, PAIRS, 2)
        return by_thread.permute(3, 1, 4, 2, 0).reshape(config.PART_SIZE, config.POSITIONS)
    else:
        return codes


@triton.jit
def add_values(total: tl.tensor, weights: tl.tensor, values: tl.tensor, config: Config) -> tl.tensor:
    """total + weights . values, for one part of the head."""
    if config.TRANSPOSED:
        return tl.dot(values, _permute_positions(weights), total)
    else:
        return tl.dot(weights, values, total)


@triton.jit
def restore_channel_order(total: tl.tensor, config: Config) -> tl.tensor:
    if config.TRANSPOSED:
        PAIRS: tl.constexpr = config.PART_SIZE // config.WARPS // 16
        by_thread = total.reshape(PAIRS, config.WARPS, 2, 8, config.ROWS)
        return by_thread.permute(1, 3, 0, 2, 4).reshape(total.shape)
    else:
        return total
