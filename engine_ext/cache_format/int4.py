"""Makes `snug_int4` a value of --kv-cache-dtype, and refuses what that cache cannot serve.

What only a layer can tell, such as its head size, is refused as the layer is built.
"""

from collections.abc import Iterator

import torch
from vllm.config import VllmConfig
from vllm.config.cache import register_kv_cache_dtype
from vllm.v1.kv_cache_interface import KVQuantMode

from attention_backends.kernels.int4.layout import BLOCK_MULTIPLE
from engine_ext.cache_format.fp8_trial import has_sinks, is_sparse
from quant_methods.formats import INT4_CACHE, int4_cache_refusal
from quant_methods.options import NAME, Options

# These move whole blocks of every cache group. Others may move only the layers that run, as no recent one does.
_CONNECTORS = (None, "SimpleCPUOffloadConnector", "OffloadingConnector")


class _Int4Dtype:
    name = INT4_CACHE

    def torch_dtype(self) -> torch.dtype:
        return torch.uint8

    def quant_mode(self) -> KVQuantMode:
        return KVQuantMode.CUSTOM


def register_int4_cache() -> None:
    register_kv_cache_dtype(INT4_CACHE)(_Int4Dtype)


def refuse_int4_without_the_flag(config: VllmConfig) -> None:
    """For an engine that does not have the flag."""
    drafters_format = config.speculative_config and config.speculative_config.kv_cache_dtype
    if INT4_CACHE in (config.cache_config.cache_dtype, drafters_format):
        raise ValueError(f"--kv-cache-dtype {INT4_CACHE} needs --quantization {NAME}; add that.")


def prepare_int4_cache(config: VllmConfig, options: Options) -> None:
    """For an engine that has the cache, or that hands over to a pool that has."""
    for obstacle in _obstacles_in_the_model(config):
        raise ValueError(int4_cache_refusal(obstacle))
    for setting in _obstacles_in_the_settings(config, options):
        raise ValueError(f"The 4-bit cache does not support {setting}; remove that, or use another --kv-cache-dtype.")
    if config.cache_config.cache_dtype == INT4_CACHE:
        config.compilation_config.pass_config.fuse_rope_kvcache_cat_mla = False  # It writes past the backend.


def _obstacles_in_the_model(config: VllmConfig) -> Iterator[str]:
    model = config.model_config
    settings = model.hf_text_config.to_dict()
    if is_sparse(model) or settings.get("compress_ratios"):  # vLLM's fused kernel writes its cache, and knows only FP8.
        yield "sparse MLA"
    if model.is_hybrid or model.is_attention_free:
        yield "recurrent layers"
    if model.get_sliding_window() or model.attention_chunk_size:
        yield "sliding or chunked attention"
    if has_sinks(model):
        yield "attention sinks"
    if model.is_encoder_decoder or model.attn_type != "decoder" or model.is_diffusion:
        yield "a model that is not a plain decoder"


def _obstacles_in_the_settings(config: VllmConfig, options: Options) -> Iterator[str]:
    cache = config.cache_config
    if cache.user_specified_block_size and cache.block_size % BLOCK_MULTIPLE:
        yield f"--block-size {cache.block_size}, which is no multiple of {BLOCK_MULTIPLE}"
    if cache.kv_cache_dtype_skip_layers:
        yield "--kv-cache-dtype-skip-layers"
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        yield "context parallelism"
    if config.scheduler_config.disable_hybrid_kv_cache_manager:  # Every token would stay in the recent cache.
        yield "--disable-hybrid-kv-cache-manager"
    speculation = config.speculative_config
    if speculation is not None and speculation.kv_cache_dtype not in (None, INT4_CACHE):
        yield "a drafter's own kv_cache_dtype"
    if speculation is not None and speculation.speculator_config.projects_context_kv:
        yield f'the speculative method "{speculation.method}"'
    if options.role == "prefill":  # The rest is about an engine's own attention.
        return

    if options.attention_kernels == "stock":
        yield '"attention_kernels": "stock"'
    if config.attention_config.backend is not None:
        yield "--attention-backend"
    if (
        options.role == "both"
        and config.kv_transfer_config
        and config.kv_transfer_config.kv_connector not in _CONNECTORS
    ):
        yield f"the connector {config.kv_transfer_config.kv_connector}"
    if cache.kv_offloading_size is not None and cache.kv_offloading_backend != "native":
        yield f"--kv-offloading-backend {cache.kv_offloading_backend}"
