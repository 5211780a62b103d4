"""Attention's two products on FP8 codes, arranged for the tensor cores.

With many rows of queries, the cache is the right operand, and tensors are [rows, any]. With FEW it is the left one, and
they are [any, rows]: codes are then widened in registers, and no rows are wasted. A sum may run in any order, so the
permutations below cost nothing. They give each thread codes that lie side by side in shared memory.
"""

import triton
import triton.language as tl

from attention_backends.kernels.fp8 import decode


@triton.jit
def read(slot: tl.tensor, live: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """[positions, WIDTH], fetched in strips of 64 bytes: wider rows would share the banks of shared memory."""
    channel = tl.arange(0, WIDTH // 64)[:, None, None] * 64 + tl.arange(0, 64)[None, None, :]
    codes = tl.load(slot[None, :, None] + channel, mask=live[None, :, None] & (channel < SIZE), other=0)
    return codes.permute(1, 0, 2).reshape(slot.shape[0], WIDTH)


@triton.jit
def _deal_channels(x: tl.tensor) -> tl.tensor:
    return x.reshape(x.shape[0], x.shape[1] // 64, 4, 8, 2).permute(0, 1, 3, 2, 4).reshape(x.shape)


@triton.jit
def _deal_positions(x: tl.tensor) -> tl.tensor:
    return x.reshape(x.shape[0] // 8, 2, 4, x.shape[1]).permute(0, 2, 1, 3).reshape(x.shape)


@triton.jit
def as_query(query: tl.tensor, FEW: tl.constexpr) -> tl.tensor:
    return _deal_channels(query.trans()).trans() if FEW else query


@triton.jit
def add_scores(scores: tl.tensor, query: tl.tensor, keys: tl.tensor, FEW: tl.constexpr) -> tl.tensor:
    return tl.dot(decode(_deal_channels(keys)), query, scores) if FEW else tl.dot(query, decode(keys).trans(), scores)


@triton.jit
def add_values(
    total: tl.tensor, weights: tl.tensor, values: tl.tensor, FEW: tl.constexpr, WARPS: tl.constexpr
) -> tl.tensor:
    """The channels of `total` are in an order of their own, which `in_order` undoes."""
    if FEW:
        POSITIONS: tl.constexpr = values.shape[0]
        dealt = _deal_positions(values).reshape(POSITIONS, WARPS, 8, total.shape[0] // WARPS // 16, 2)
        dealt = dealt.permute(3, 1, 4, 2, 0).reshape(total.shape[0], POSITIONS)
        return tl.dot(decode(dealt), _deal_positions(weights), total)
    else:
        return tl.dot(weights, decode(values), total)


@triton.jit
def in_order(total: tl.tensor, FEW: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    if FEW:
        dealt = total.reshape(total.shape[0] // WARPS // 16, WARPS, 2, 8, total.shape[1])
        return dealt.permute(1, 3, 0, 2, 4).reshape(total.shape)
    else:
        return total
