"""Stand-ins for the compiled operations that vLLM's runner, its Triton kernels and Humming need on a GPU.

Each has the name of the operation that it replaces. Peers are timed with `silu_and_mul` and `moe_align_block_size`, so
each of those is one launch, as the original is.
"""

from types import SimpleNamespace

import torch
import triton
import triton.language as tl

from attention_backends.kernels.mla import cuda as mla

_ALIGN_TILE = 512


def get_cuda_view_from_cpu_tensor(tensor):
    """Pinned memory has the same address on the device."""
    storage = tensor.untyped_storage()
    interface = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": (storage.data_ptr(), False), "version": 2}
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface, owner=tensor), device="cuda")
    return memory.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def weak_ref_tensor(tensor):
    return tensor


@triton.jit
def _silu_and_mul_kernel(out_ptr, x_ptr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """out = silu(gate) * up, with a program for each row.

    x: [rows, 2 * WIDTH], the gate and then up.  out: [rows, WIDTH].
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, TILE)
    in_row = columns < WIDTH
    gate = tl.load(x_ptr + 2 * row * WIDTH + columns, mask=in_row).to(tl.float32)
    up = tl.load(x_ptr + (2 * row + 1) * WIDTH + columns, mask=in_row).to(tl.float32)
    tl.store(out_ptr + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, mask=in_row)


def silu_and_mul(out, x):
    width = out.shape[-1]
    num_rows = out.numel() // width
    _silu_and_mul_kernel[(num_rows,)](out, x, width, triton.next_power_of_2(width))


@triton.jit(do_not_specialize=["num_choices", "capacity"])
def _align_kernel(
    topk_ids_ptr,
    sorted_choices_ptr,
    expert_ids_ptr,
    padded_total_ptr,
    num_choices,
    capacity,
    BLOCK: tl.constexpr,
    BINS: tl.constexpr,
    TILE: tl.constexpr,
):
    """Sorts the tokens' choices by expert, and pads each expert's run to whole blocks of BLOCK choices.

    There is a program for each expert.

    topk_ids: [num_choices], the expert of each choice, or -1 for none.
    sorted_choices: [capacity], indices into topk_ids. Padding is `num_choices`.
    expert_ids: [capacity / BLOCK], the expert of each block, or -1 past the last run.
    padded_total: [1], where the last run ends.
    """
    expert = tl.program_id(0)
    lanes = tl.arange(0, TILE)
    bins = tl.arange(0, BINS)

    # Every program counts all the choices, to find its own run. The last bin takes those that name no expert.
    sizes = tl.zeros([BINS], tl.int32)
    for offset in range(0, num_choices, TILE):
        chosen = tl.load(topk_ids_ptr + offset + lanes, mask=offset + lanes < num_choices, other=-1).to(tl.int32)
        sizes += tl.histogram(tl.where(chosen < 0, BINS - 1, chosen), BINS)
    sizes = tl.cdiv(sizes, BLOCK) * BLOCK
    run_start = tl.sum(tl.where(bins < expert, sizes, 0), 0)
    run_end = tl.sum(tl.where(bins <= expert, sizes, 0), 0)

    filled_end = run_start
    for offset in range(0, tl.where(run_end > run_start, num_choices, 0), TILE):
        is_own = tl.load(topk_ids_ptr + offset + lanes, mask=offset + lanes < num_choices, other=-1) == expert
        tl.store(sorted_choices_ptr + filled_end + tl.cumsum(is_own.to(tl.int32), 0) - 1, offset + lanes, mask=is_own)
        filled_end += tl.sum(is_own.to(tl.int32), 0)

    # The last program also pads all that lies past its run.
    padding_end = run_end
    if expert == tl.num_programs(0) - 1:
        tl.store(padded_total_ptr, run_end)
        padding_end = capacity
    for offset in range(filled_end, padding_end, TILE):
        tl.store(sorted_choices_ptr + offset + lanes, num_choices, mask=offset + lanes < padding_end)
    for offset in range(run_start // BLOCK, tl.cdiv(padding_end, BLOCK), TILE):
        blocks = offset + lanes
        owners = tl.where(blocks * BLOCK < run_end, expert, -1)
        tl.store(expert_ids_ptr + blocks, owners, mask=blocks * BLOCK < padding_end)


def moe_align_block_size(
    topk_ids, num_experts, block_size, sorted_choices, expert_ids, padded_total, expert_map=None, scatter_idx=None
):
    assert expert_map is None
    assert scatter_idx is None
    _align_kernel[(num_experts,)](
        topk_ids,
        sorted_choices,
        expert_ids,
        padded_total,
        num_choices=topk_ids.numel(),
        capacity=len(sorted_choices),
        BLOCK=block_size,
        BINS=triton.next_power_of_2(num_experts + 1),
        TILE=_ALIGN_TILE,
    )


def moe_sum(terms, out, topk_ids=None, expert_map=None):
    torch.sum(terms, 1, out=out)


def topk_softmax(weights, ids, sources, logits, renormalize=False, e_score_correction_bias=None, is_padding=None):
    assert e_score_correction_bias is None
    chosen = logits.float().softmax(-1).topk(ids.shape[1])
    weights[:] = chosen.values
    ids[:] = chosen.indices
    if renormalize:
        weights /= weights.sum(-1, keepdim=True)
    if is_padding is not None:
        ids.masked_fill_(is_padding[:, None], -1)


def dsv3_fused_a_gemm(out, left, right):
    torch.mm(left, right, out=out)


def vocab_parallel_embedding(ids, weight, start, end, *added_vocabulary):
    """The embeddings of the tokens from `start` to `end`, which are this rank's, and zeros for all others."""
    is_own = (ids >= start) & (ids < end)
    rows = ((ids - start) * is_own).long()
    return weight[rows] * is_own[:, None]


def concat_and_cache_mla(latent, rope, cache, slots, kv_cache_dtype, scale, skip_scale=False):
    if cache.element_size() == 1:
        mla.write(cache, latent, rope, slots, scale)
        return
    slots = slots.clamp(min=0)  # Padding goes to the null block.
    block_size = cache.shape[1]
    cache[slots // block_size, slots % block_size] = torch.cat([latent, rope], -1)[: len(slots)]


def gather_and_maybe_dequant_cache(
    src_cache, dst, block_table, cu_seq_lens, token_to_seq, num_tokens, kv_cache_dtype, scale, seq_starts
):
    block_size = src_cache.shape[1]
    requests = token_to_seq[:num_tokens].long()
    positions = torch.arange(num_tokens, device=dst.device) - cu_seq_lens[requests] + seq_starts[requests]
    block_ids = block_table[requests, positions // block_size]
    row_bytes = src_cache.view(torch.uint8)[block_ids, positions % block_size]
    is_fp8 = src_cache.element_size() == 1
    dst[:num_tokens] = row_bytes.view(src_cache.dtype).float() * (scale if is_fp8 else 1)


# vLLM looks for these in `torch.ops._C`,
IN_TORCH_OPS = [get_cuda_view_from_cpu_tensor, weak_ref_tensor, silu_and_mul]
# and for these in `vllm._custom_ops`.
IN_CUSTOM_OPS = [
    moe_align_block_size,
    moe_sum,
    topk_softmax,
    dsv3_fused_a_gemm,
    vocab_parallel_embedding,
    concat_and_cache_mla,
    gather_and_maybe_dequant_cache,
]
