"""The groups of arguments that these kernels take, and the address of a row.

Triton specializes on every member of a tuple. So nothing that changes from step to step, such as a count of requests,
may join one: it would bring a new build. A `ptr` is a torch tensor on the host, and a pointer in a kernel.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl


class Heads(NamedTuple):
    """A tensor of [tokens, heads, ...] whose channels lie side by side."""

    ptr: Any
    token_stride: int
    head_stride: int


class Cache(NamedTuple):
    """FP8 codes as bytes, [blocks, key heads, block size, slot size]. The codes of a slot lie side by side."""

    ptr: Any
    block_stride: int
    head_stride: int
    slot_stride: int


class Scales(NamedTuple):
    softmax: float  # It multiplies the scores.
    key_ptr: Any  # float32 []: a key is its code times this.
    value_ptr: Any  # float32 []: a value is its code times this.


class Partials(NamedTuple):
    """What the attention kernel leaves for the merge. All three are contiguous."""

    out_ptr: Any  # float32 [partials, key heads, ROWS, HEAD_SIZE]: attention over one split alone.
    log_sums_ptr: Any  # float32 [partials, key heads, ROWS]: log2 of that softmax's denominator.
    records_ptr: Any  # int32 [1 + tiles, RECORD_SIZE]: the tiles to merge, as splits.py lays them out.


class Config(NamedTuple):
    """The constants of one build of the attention kernel. Each is a `tl.constexpr`."""

    BLOCK_SIZE: tl.constexpr
    KV_HEADS: tl.constexpr
    GROUP: tl.constexpr  # Query heads for each key head.
    HEAD_SIZE: tl.constexpr  # Of a key and of a value, or of MLA's latent.
    ROPE_SIZE: tl.constexpr  # Of the rotary part of MLA's key. It is 0 for GQA.
    WINDOW: tl.constexpr  # The positions that a row sees, its own included. It is 0 for no window.
    SOFT_CAP: tl.constexpr  # It is 0 for no cap.
    MAX_REQUESTS: tl.constexpr  # A power of two.
    ROWS: tl.constexpr  # Of a tile.
    POSITIONS: tl.constexpr  # That one step of the loop reads.
    WARPS: tl.constexpr
    PART_SIZE: tl.constexpr  # A head is held as parts of this many channels, so that the registers suffice.
    TRANSPOSED: tl.constexpr  # Whether tensors are [any, ROWS] rather than [ROWS, any]. products.py says why.
    ROW_AXIS: tl.constexpr
    POSITION_AXIS: tl.constexpr  # The other axis. Channels lie along it too.


class Rows(NamedTuple):
    """Some rows of one request under one key head. Only a kernel makes this."""

    first_token: tl.tensor  # The request's, in the batch.
    kv_head: tl.tensor
    numbers: tl.tensor  # Row r is the request's new token r // GROUP, and the query head r % GROUP of the group.
    is_real: tl.tensor  # False for the rows that only fill a tile.


def heads_of(tensor: torch.Tensor) -> Heads:
    return Heads(tensor, tensor.stride(0), tensor.stride(1))


def cache_of(codes: torch.Tensor) -> Cache:
    return Cache(codes, codes.stride(0), codes.stride(1), codes.stride(2))


@triton.jit
def row_pointers(tensor: Heads, rows: Rows, GROUP: tl.constexpr) -> tl.tensor:
    """The address of each row's first channel."""
    token_offset = rows.first_token.to(tl.int64) * tensor.token_stride
    group_offset = rows.kv_head.to(tl.int64) * GROUP * tensor.head_stride
    first_row_ptr = tensor.ptr + (token_offset + group_offset)
    token_ptrs = first_row_ptr + (rows.numbers // GROUP).to(tl.int64) * tensor.token_stride
    return token_ptrs + (rows.numbers % GROUP).to(tl.int64) * tensor.head_stride
