"""Other kernels for the same attention. Each is imported only when it is tried.

A peer takes the bench and an exit stack. It returns a function that prepares a case, and returns that case's launch.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from engine_ext.tuning.cases.attention import FP8

Launch = Callable[[], torch.Tensor]


def _whole_query(case: Any) -> torch.Tensor:
    return torch.cat([case.query, case.query_rope], -1) if case.shape.is_mla else case.query


def _keys_and_values(case: Any, cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    head_size = case.shape.size
    if case.shape.is_mla:
        return cache, cache[..., :head_size]
    return cache[..., :head_size], cache[..., head_size:]


def _sdpa(bench: Any, case: Any) -> Launch:
    """It reads a contiguous copy of each context, which favours it. The heads that share a key are its queries."""
    copy_bytes = len(case.query_lens) * case.max_seq_len * bench.token_bytes
    if case.query_lens[0] > 1 or copy_bytes > bench.plan.cache_bytes:
        raise NotImplementedError("This peer serves decode only, and needs a copy of every request's cache.")
    contexts = bench.bf16_cache[case.batch.block_table].transpose(1, 2).flatten(2, 3)
    keys, values = _keys_and_values(case, contexts)
    query = _whole_query(case).unflatten(1, (case.shape.kv_heads, -1))

    def launch() -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(query, keys, values, scale=case.scale).flatten(1, 2)

    return launch


def _triton_gqa(case: Any, cache: torch.Tensor) -> Launch:
    from vllm.v1.attention.backends import triton_attn
    from vllm.v1.kv_cache_interface import get_kv_quant_mode

    shape = case.shape
    is_fp8 = cache.dtype == FP8
    segments = triton_attn.NUM_PAR_SOFTMAX_SEGMENTS
    split_up_to = triton_attn.MIN_LAUNCH_GRID_SIZE_2D // shape.kv_heads
    partials = torch.empty(min(len(case.query), split_up_to), shape.heads, segments, shape.size, device="cuda")
    keys, values = _keys_and_values(case, cache.transpose(1, 2))
    scale = case.cache_scales[0]
    scales = scale.expand(len(case.query_lens), shape.kv_heads)
    arguments = {
        "q": case.query.to(cache.dtype),  # vLLM rounds it in a kernel of its own, which is not timed.
        "k": keys,
        "v": values,
        "out": case.out,
        "cu_seqlens_q": case.batch.query_start_loc,
        "max_seqlen_q": case.query_lens[0],
        "seqused_k": case.batch.seq_lens,
        "max_seqlen_k": case.max_seq_len,
        "softmax_scale": case.scale,
        "causal": True,
        "window_size": (-1, -1),
        "block_table": case.batch.block_table,
        "softcap": 0,
        "q_descale": scale if is_fp8 else None,
        "k_descale": scales,
        "v_descale": scales,
        "seq_threshold_3D": split_up_to,
        "num_par_softmax_segments": segments,
        "softmax_segm_output": partials,
        "softmax_segm_max": partials.new_empty(partials.shape[:3]),
        "softmax_segm_expsum": partials.new_empty(partials.shape[:3]),
        "kv_quant_mode": get_kv_quant_mode("fp8" if is_fp8 else "auto"),
    }

    def launch() -> torch.Tensor:
        triton_attn.unified_attention(**arguments)
        return case.out

    return launch


def _triton_mla(case: Any, cache: torch.Tensor) -> Launch:
    from vllm.v1.attention.backends.mla import triton_mla

    multiprocessors = torch.cuda.get_device_properties(0).multi_processor_count
    num_splits = triton_mla._compute_num_kv_splits(case.max_seq_len, multiprocessors)
    partials = case.lse.new_empty(*case.lse.shape, num_splits, case.shape.size + 1)
    query = _whole_query(case)
    keys, values = _keys_and_values(case, cache.transpose(1, 2))
    scale = case.cache_scales[0]

    def launch() -> torch.Tensor:
        triton_mla.decode_attention_fwd(
            query,
            keys,
            values,
            case.out,
            case.lse,
            case.batch.block_table,
            case.batch.seq_lens,
            partials,
            num_splits,
            case.scale,
            case.shape.block_size,
            k_scale=scale,
            v_scale=scale,
            is_mla=True,
        )
        return case.out

    return launch


def _triton(bench: Any, cache: torch.Tensor) -> Callable[[Any], Launch]:
    return functools.partial(_triton_mla if bench.shape.is_mla else _triton_gqa, cache=cache)


def _flash(bench: Any, stack: Any) -> Callable[[Any], Launch]:
    from vllm.vllm_flash_attn import FA3_AVAILABLE, flash_attn_varlen_func

    if not FA3_AVAILABLE:
        raise ImportError("This vLLM has no FlashAttention 3.")

    def launcher(case: Any) -> Launch:
        keys, values = _keys_and_values(case, bench.bf16_cache.transpose(1, 2))
        query = case.query
        latent_query = None
        if case.shape.is_mla:  # It takes the rotary parts as the query and the key, and the latent query apart.
            query = case.query_rope
            latent_query = case.query
            keys = keys[..., case.shape.size :]
        return functools.partial(
            flash_attn_varlen_func,
            query,
            keys,
            values,
            case.query_lens[0],
            case.batch.query_start_loc,
            case.max_seq_len,
            q_v=latent_query,
            seqused_k=case.batch.seq_lens,
            block_table=case.batch.block_table,
            softmax_scale=case.scale,
            causal=True,
            fa_version=3,
        )

    return launcher


IN_TORCH = {"SDPA BF16": lambda bench, stack: functools.partial(_sdpa, bench)}
IN_VLLM = {
    "Triton FP8": lambda bench, stack: _triton(bench, bench.cache.view(FP8)),
    "Triton BF16": lambda bench, stack: _triton(bench, bench.bf16_cache),
    "FlashAttention BF16": _flash,
}
