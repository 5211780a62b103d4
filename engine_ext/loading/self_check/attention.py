"""Takes one layer of each kind through prefill, prefill over its cached context, and decode."""

from itertools import pairwise
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.platforms import current_platform

from attention_backends.calibrated import CALIBRATED_CLASSES, is_bypassed
from attention_backends.latent_scales import is_mla
from engine_ext.loading.kernels_in_use import backend_name
from engine_ext.loading.self_check.inputs import gqa_inputs, mla_inputs
from engine_ext.loading.self_check.outcomes import Outcome, Part, Unchecked, relative_error
from engine_ext.loading.self_check.pages import Pages
from quant_methods.formats import INT4_CACHE

_LENGTH = 105  # Enough to cross a block of 64, and for a 4-bit cache to have packed a third of it.
_CHUNK = 64

# By the cache's type. Rounding alone gives about a third of each. Keys that are read wrongly give 0.6 or more.
_TOLERANCES = {
    **dict.fromkeys(("auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_ds_mla"), 0.15),
    **dict.fromkeys(("fp8_e5m2", INT4_CACHE), 0.3),
}
_KNOWN_CLASSES = (MLAAttention, *CALIBRATED_CLASSES, *CALIBRATED_CLASSES.values())


def one_of_each_kind(model: torch.nn.Module) -> list[Any]:
    layers: dict[tuple[Any, ...], Any] = {}
    for layer in model.modules():
        if is_mla(layer):
            layers.setdefault((type(layer), backend_name(layer), layer.kv_cache_dtype), layer)
        elif isinstance(layer, Attention) and layer.attn_type == "decoder" and not layer.kv_sharing_target_layer_name:
            form = (layer.num_heads, layer.num_kv_heads, layer.head_size, layer.sliding_window, layer.has_sink)
            layers.setdefault((type(layer), backend_name(layer), layer.kv_cache_dtype, *form), layer)
    return list(layers.values())


def _require_known(config: VllmConfig, layer: Any) -> None:
    if type(layer) not in _KNOWN_CLASSES or (isinstance(layer, Attention) and is_bypassed(layer)):
        raise Unchecked("the model writes its cache by a kernel of its own")
    if layer.kv_cache_dtype not in _TOLERANCES:
        raise Unchecked(f"snug does not know how {layer.kv_cache_dtype} rounds")
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise Unchecked("a rank holds only a part of each context")
    if config.model_config.uses_alibi or config.model_config.is_diffusion:
        raise Unchecked("the model's scores are not those of plain causal attention")
    if is_mla(layer) and (layer.sliding_window or (layer.impl.is_sparse and not current_platform.is_cpu())):
        raise Unchecked("the backend chooses which positions it reads")


def check_attention(runner: Any, layer: Any) -> list[Outcome]:
    """It needs no other rank."""
    config = runner.vllm_config
    _require_known(config, layer)
    pages = Pages(runner, layer.layer_name, min(_LENGTH, config.model_config.max_model_len))
    length = pages.length
    dtype = config.model_config.dtype
    chosen = layer.impl.topk_indices_buffer if is_mla(layer) and layer.impl.is_sparse else None
    if is_mla(layer):
        inputs = mla_inputs(layer, length, dtype, runner.device, window=None if chosen is None else chosen.shape[1])
    else:
        inputs = gqa_inputs(layer, length, dtype, runner.device)

    chunk = min(_CHUNK, config.scheduler_config.max_num_batched_tokens, 2 * length // 3)
    outcomes = []
    with pages.borrowed():
        for start, end in pairwise([*range(0, length - 1, chunk), length - 1, length]):
            if chosen is not None:
                _choose_the_latest(chosen, start, end)
            expected = inputs.expected[start:end]
            with pages.step(start, end):
                output = layer(*(tensor[start:end].clone() for tensor in inputs.arguments), expected.shape)
            work = "decode" if end == length else "prefill over cached context" if start else "prefill"
            part, kernel = _served_by(layer, is_prefill=end - start > 1)
            error = relative_error(output, expected)
            outcomes.append(Outcome(part, kernel, work, error, _TOLERANCES[layer.kv_cache_dtype]))
    return outcomes


def _served_by(layer: Any, is_prefill: bool) -> tuple[Part, str]:
    if is_prefill and is_mla(layer) and layer.impl.supports_dense_mha_prefill:
        return "MLA prefill", type(layer.prefill_backend).__name__
    return "attention", backend_name(layer)


def _choose_the_latest(chosen: torch.Tensor, start: int, end: int) -> None:
    """Stands in for a sparse layer's indexer. `chosen` is [tokens, positions that each reads], padded with -1."""
    positions = torch.arange(start, end)[:, None] - torch.arange(chosen.shape[1])
    chosen[: end - start] = positions.clamp(min=-1)
