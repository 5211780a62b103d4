"""Other kernels for the same attention. Each is imported only when it is tried."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from rig.kernels.attention_cases import FP8

Launch = Callable[[], torch.Tensor]


def _whole_query(case: Any) -> torch.Tensor:
    return torch.cat([case.query, case.query_rope], -1) if case.shape.is_mla else case.query


def _keys_and_values(case: Any, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    size = case.shape.size
    return (rows, rows[..., :size]) if case.shape.is_mla else (rows[..., :size], rows[..., size:])


def _sdpa(bench: Any, case: Any) -> Launch:
    """Without blocks, which favours it. The heads that share a key are its queries."""
    if case.fed[0] > 1 or len(case.fed) * case.longest * bench.token_bytes > bench.plan.pool_bytes:
        raise NotImplementedError("This peer serves decode only, and needs a copy of every request's cache.")
    rows = bench.bf16_cache[case.batch.block_table].transpose(1, 2).flatten(2, 3)
    query, cached = _whole_query(case).unflatten(1, (case.shape.kv_heads, -1)), _keys_and_values(case, rows)
    return lambda: torch.nn.functional.scaled_dot_product_attention(query, *cached, scale=case.scale).flatten(1, 2)


def _triton_gqa(case: Any, cache: torch.Tensor) -> Launch:
    from vllm.v1.attention.backends import triton_attn
    from vllm.v1.kv_cache_interface import get_kv_quant_mode

    shape, is_fp8, segments = case.shape, cache.dtype == FP8, triton_attn.NUM_PAR_SOFTMAX_SEGMENTS
    split_up_to = triton_attn.MIN_LAUNCH_GRID_SIZE_2D // shape.kv_heads
    room = torch.empty(min(len(case.query), split_up_to), shape.heads, segments, shape.size, device="cuda")
    keys, values = _keys_and_values(case, cache.transpose(1, 2))
    scales = case.scales[0].expand(len(case.fed), shape.kv_heads)
    arguments = {
        "q": case.query.to(cache.dtype),  # vLLM rounds it in a kernel of its own, which is not timed.
        "k": keys,
        "v": values,
        "out": case.out,
        "cu_seqlens_q": case.batch.query_start_loc,
        "max_seqlen_q": case.fed[0],
        "seqused_k": case.batch.seq_lens,
        "max_seqlen_k": case.longest,
        "softmax_scale": case.scale,
        "causal": True,
        "window_size": (-1, -1),
        "block_table": case.batch.block_table,
        "softcap": 0,
        "q_descale": case.scales[0] if is_fp8 else None,
        "k_descale": scales,
        "v_descale": scales,
        "seq_threshold_3D": split_up_to,
        "num_par_softmax_segments": segments,
        "softmax_segm_output": room,
        "softmax_segm_max": room.new_empty(room.shape[:3]),
        "softmax_segm_expsum": room.new_empty(room.shape[:3]),
        "kv_quant_mode": get_kv_quant_mode("fp8" if is_fp8 else "auto"),
    }

    def launch() -> torch.Tensor:
        triton_attn.unified_attention(**arguments)
        return case.out

    return launch


def _triton_mla(case: Any, cache: torch.Tensor) -> Launch:
    from vllm.v1.attention.backends.mla import triton_mla

    splits = triton_mla._compute_num_kv_splits(case.longest, torch.cuda.get_device_properties(0).multi_processor_count)
    query, room = _whole_query(case), case.lse.new_empty(*case.lse.shape, splits, case.shape.size + 1)
    tensors = query, *_keys_and_values(case, cache.transpose(1, 2)), case.out, case.lse
    blocks = case.batch.block_table, case.batch.seq_lens, room, splits, case.scale, case.shape.block_size

    def launch() -> torch.Tensor:
        triton_mla.decode_attention_fwd(*tensors, *blocks, k_scale=case.scales[0], v_scale=case.scales[0], is_mla=True)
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
        query, latent = case.query, None
        if case.shape.is_mla:
            query, latent, keys = case.query_rope, case.query, keys[..., case.shape.size :]
        batch = case.batch
        arguments = {"seqused_k": batch.seq_lens, "block_table": batch.block_table, "softmax_scale": case.scale}
        lengths = case.fed[0], batch.query_start_loc, case.longest
        return lambda: flash_attn_varlen_func(
            query, keys, values, *lengths, q_v=latent, causal=True, fa_version=3, **arguments
        )

    return launcher


IN_TORCH = {"SDPA BF16": lambda bench, stack: functools.partial(_sdpa, bench)}
IN_VLLM = {
    "Triton FP8": lambda bench, stack: _triton(bench, bench.cache.view(FP8)),
    "Triton BF16": lambda bench, stack: _triton(bench, bench.bf16_cache),
    "FlashAttention BF16": _flash,
}
