"""A calibration's change of basis in Triton. It is one launch, where torch's products and their copies take five."""

import torch
import triton
import triton.language as tl

from attention_backends.kernels.triton_attention.arguments import Heads, heads_of

_TOKENS = 32  # Of a program.
_FLOAT32_TOKENS = 16  # Its product takes three passes, and would spill registers with more.
_CHANNELS = 64  # Of a program's output, and of one step of its sum.


@triton.jit
def _multiply(
    source: Heads,
    target: Heads,
    head: tl.tensor,
    mean_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    num_tokens: tl.tensor,
    SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """target = (source - mean) @ matrix, for the program's tokens and columns of one head. The mean may be None."""
    token = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    column = (tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    source_ptrs = source.ptr + token * source.token_stride + head * source.head_stride
    total = tl.zeros([TOKENS, CHANNELS], tl.float32)
    for first in tl.static_range(0, SIZE, CHANNELS):
        channel = first + tl.arange(0, CHANNELS)
        is_channel = channel < SIZE
        vectors = tl.load(source_ptrs + channel[None, :], mask=(token < num_tokens) & is_channel[None, :], other=0)
        if mean_ptr is not None:
            mean = tl.load(mean_ptr + channel, mask=is_channel, other=0)
            vectors = (vectors.to(tl.float32) - mean.to(tl.float32)[None, :]).to(vectors.dtype)
        matrix_ptrs = matrix_ptr + channel[:, None] * SIZE + column
        matrix = tl.load(matrix_ptrs, mask=is_channel[:, None] & (column < SIZE), other=0)
        total = tl.dot(vectors, matrix, total, input_precision="tf32x3")  # The precision is for float32.
    target_ptrs = target.ptr + token * target.token_stride + head * target.head_stride + column
    tl.store(target_ptrs, total, mask=(token < num_tokens) & (column < SIZE))


@triton.jit(do_not_specialize=["num_tokens"])
def transform_kernel(
    query: Heads,
    key: Heads,
    new_query: Heads,
    new_key: Heads,
    mean_ptr: tl.tensor,
    matrices_ptr: tl.tensor,
    num_tokens: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """new_query = query @ query matrix, and new_key = (key - mean) @ key matrix.

    query     [tokens, KV_HEADS * GROUP, SIZE]
    key       [tokens, KV_HEADS, SIZE]
    mean      [KV_HEADS, SIZE]
    matrices  [2, KV_HEADS, SIZE, SIZE]

    The grid is [tokens / TOKENS, the query's heads and then the key's, SIZE / CHANNELS].
    """
    head = tl.program_id(1)
    if head < KV_HEADS * GROUP:
        matrix_ptr = matrices_ptr + head // GROUP * SIZE * SIZE
        _multiply(query, new_query, head, None, matrix_ptr, num_tokens, SIZE, TOKENS, CHANNELS)
    else:
        kv_head = head - KV_HEADS * GROUP
        matrix_ptr = matrices_ptr + (KV_HEADS + kv_head) * SIZE * SIZE
        _multiply(key, new_key, kv_head, mean_ptr + kv_head * SIZE, matrix_ptr, num_tokens, SIZE, TOKENS, CHANNELS)


def empty_results(
    query: torch.Tensor, key: torch.Tensor, mean: torch.Tensor, matrices: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """What `transform` returns, without its values. torch.compile traces this in its place."""
    return query.new_empty(query.shape), key.new_empty(key.shape)


def transform(
    query: torch.Tensor, key: torch.Tensor, mean: torch.Tensor, matrices: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """As the reference."""
    kv_heads, size = mean.shape
    num_heads = query.shape[1:].numel() // size
    new_query, new_key = empty_results(query, key, mean, matrices)
    tensors = (query, key, new_query, new_key)
    by_head = [heads_of(tensor.flatten(1).unflatten(1, (-1, size))) for tensor in tensors]
    tokens = _FLOAT32_TOKENS if query.dtype == torch.float32 else _TOKENS
    grid = (triton.cdiv(len(query), tokens), num_heads + kv_heads, triton.cdiv(size, _CHANNELS))
    transform_kernel[grid](
        *by_head,
        mean,
        matrices,
        len(query),
        KV_HEADS=kv_heads,
        GROUP=num_heads // kv_heads,
        SIZE=size,
        TOKENS=tokens,
        CHANNELS=_CHANNELS,
    )
    return new_query, new_key
