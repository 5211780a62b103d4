"""Stand-ins for the compiled operations that vLLM's runner, its Triton kernels and Humming need on a GPU."""

from types import SimpleNamespace

import torch
import triton
import triton.language as tl

from attention_backends.kernels.mla import cuda as mla


def get_cuda_view_from_cpu_tensor(tensor):
    """Pinned memory has the same address on the device."""
    storage = tensor.untyped_storage()
    interface = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": (storage.data_ptr(), False), "version": 2}
    view = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface, owner=tensor), device="cuda")
    return view.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def weak_ref_tensor(tensor):
    return tensor


@triton.jit
def _silu_and_mul(out, x, WIDTH: tl.constexpr, TILE: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    gate = tl.load(x + 2 * row * WIDTH + at, mask=at < WIDTH).to(tl.float32)
    up = tl.load(x + (2 * row + 1) * WIDTH + at, mask=at < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + at, gate * tl.sigmoid(gate) * up, mask=at < WIDTH)


def silu_and_mul(out, x):
    """One launch, like the original, because peers are timed with it."""
    width = out.shape[-1]
    _silu_and_mul[(out.numel() // width,)](out, x, width, triton.next_power_of_2(width))


@triton.jit(do_not_specialize=["count", "room"])
def _align(ids, members, experts, total, count, room, BLOCK: tl.constexpr, BINS: tl.constexpr, TILE: tl.constexpr):
    expert, lane, bins = tl.program_id(0), tl.arange(0, TILE), tl.arange(0, BINS)
    sizes = tl.zeros([BINS], tl.int32)
    for at in range(0, count, TILE):
        chosen = tl.load(ids + at + lane, mask=at + lane < count, other=-1).to(tl.int32)
        sizes += tl.histogram(tl.where(chosen < 0, BINS - 1, chosen), BINS)
    sizes = tl.cdiv(sizes, BLOCK) * BLOCK
    first, end = tl.sum(tl.where(bins < expert, sizes, 0), 0), tl.sum(tl.where(bins <= expert, sizes, 0), 0)
    filled = first
    for at in range(0, tl.where(end > first, count, 0), TILE):
        own = tl.load(ids + at + lane, mask=at + lane < count, other=-1) == expert
        tl.store(members + filled + tl.cumsum(own.to(tl.int32), 0) - 1, at + lane, mask=own)
        filled += tl.sum(own.to(tl.int32), 0)
    last = end
    if expert == tl.num_programs(0) - 1:
        tl.store(total, end)
        last = room
    for at in range(filled, last, TILE):
        tl.store(members + at + lane, count, mask=at + lane < last)
    for at in range(first // BLOCK, tl.cdiv(last, BLOCK), TILE):
        block = at + lane
        tl.store(experts + block, tl.where(block * BLOCK < end, expert, -1), mask=block * BLOCK < last)


def moe_align_block_size(topk_ids, experts, block, members, block_experts, total, expert_map=None, scatter_idx=None):
    """One launch too."""
    assert expert_map is None
    assert scatter_idx is None
    count, bins = topk_ids.numel(), triton.next_power_of_2(experts + 1)
    _align[(experts,)](topk_ids, members, block_experts, total, count, len(members), block, bins, 512)


def moe_sum(terms, out, topk_ids=None, expert_map=None):
    torch.sum(terms, 1, out=out)


def topk_softmax(weights, ids, sources, logits, renormalize=False, e_score_correction_bias=None, is_padding=None):
    assert e_score_correction_bias is None
    weights[:], ids[:] = logits.float().softmax(-1).topk(ids.shape[1])
    if renormalize:
        weights /= weights.sum(-1, keepdim=True)
    if is_padding is not None:
        ids.masked_fill_(is_padding[:, None], -1)


def dsv3_fused_a_gemm(out, left, right):
    torch.mm(left, right, out=out)


def vocab_parallel_embedding(ids, weight, start, end, *added):
    own = (ids >= start) & (ids < end)
    return weight[((ids - start) * own).long()] * own[:, None]


def concat_and_cache_mla(latent, rope, cache, slots, kv_cache_dtype, scale, skip_scale=False):
    if cache.element_size() == 1:
        mla.write(cache, latent, rope, slots, scale)
    else:  # Padding goes to the null block.
        slots = slots.clamp(min=0)
        cache[slots // cache.shape[1], slots % cache.shape[1]] = torch.cat([latent, rope], -1)[: len(slots)]


def gather_and_maybe_dequant_cache(
    src_cache, dst, block_table, cu_seq_lens, token_to_seq, num_tokens, kv_cache_dtype, scale, seq_starts
):
    request, size = token_to_seq[:num_tokens].long(), src_cache.shape[1]
    position = torch.arange(num_tokens, device=dst.device) - cu_seq_lens[request] + seq_starts[request]
    rows = src_cache.view(torch.uint8)[block_table[request, position // size], position % size]
    dst[:num_tokens] = rows.view(src_cache.dtype).float() * (scale if src_cache.element_size() == 1 else 1)


# Where vLLM looks for each.
TORCH = [get_cuda_view_from_cpu_tensor, weak_ref_tensor, silu_and_mul]
CUSTOM_OPS = [
    moe_align_block_size,
    moe_sum,
    topk_softmax,
    dsv3_fused_a_gemm,
    vocab_parallel_embedding,
    concat_and_cache_mla,
    gather_and_maybe_dequant_cache,
]
