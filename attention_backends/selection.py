"""Applies the `attention_kernels` option, by choosing between snug's Triton backends and vLLM's own.

Every vLLM process imports this module, and only a worker needs the backends. So the functions import them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.platforms import current_platform

from quant_methods.formats import INT4_CACHE, int4_cache_refusal
from quant_methods.options import Options, given_options, read_options


def choose_backend(stock: Callable[..., Any], backend: Any, attn_selector_config: Any, **others: Any) -> Any:
    """Wraps `stock`, vLLM's choice of a layer's backend. `backend` is the one that the user or the model asks for."""
    config = get_current_vllm_config()
    if attn_selector_config.kv_cache_dtype == INT4_CACHE:
        return _int4_backend(attn_selector_config)
    if given_options(config.additional_config) is None or not current_platform.is_cuda():
        return stock(backend, attn_selector_config, **others)
    from quant_methods.kernel_choice import OwnKernel, takes_snugs_kernel

    options = read_options(config.additional_config)
    avoided = options.avoid_kernels

    def stock_backend() -> Any:
        first = stock(backend, attn_selector_config, **others)
        if first.__name__ not in avoided:
            return first
        return _next_backend(attn_selector_config, others["num_heads"], avoided) if backend is None else None

    def stock_name() -> str | None:
        chosen = stock_backend()
        return chosen and chosen.__name__

    our_backend, shape = _our_backend_and_shape(config, attn_selector_config, others["num_heads"])
    ours = OwnKernel(our_backend.__name__, shape, _obstacle(config, our_backend, backend, attn_selector_config))
    if takes_snugs_kernel("attention_kernels", options.attention_kernels, avoided, ours, stock_name):
        return our_backend
    return stock_backend()


def _next_backend(layer_config: Any, num_heads: int | None, avoided: Sequence[str]) -> Any:
    """The first in vLLM's ranking that is not avoided, or None."""
    capability = current_platform.get_device_capability()
    candidates, _ = current_platform.get_valid_backends(capability, layer_config, num_heads)
    backends = [candidate.backend_class for candidate in candidates]
    return next((backend for backend in backends if backend.__name__ not in avoided), None)


def _int4_backend(layer_config: Any) -> Any:
    from attention_backends.int4.backends import Int4GqaBackend, Int4MlaBackend

    backend = Int4MlaBackend if layer_config.use_mla else Int4GqaBackend
    reasons = backend.validate_configuration(device_capability=None, **layer_config._asdict())
    if reasons:
        raise ValueError(int4_cache_refusal(f"one of the layers ({', '.join(reasons)})"))
    return backend


def require_honoured(options: Options, model: torch.nn.Module) -> None:
    """Refuses a model that was to have snug's kernels and has none.

    Some models name their own backend, or have no attention, and so never come to `choose_backend`.
    """
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

    from attention_backends.int4.backends import Int4Backend
    from attention_backends.triton_base import TritonFp8Backend
    from quant_methods.kernel_choice import refusal

    if options.attention_kernels != "snug" or not current_platform.is_cuda():
        return
    layers = [layer for layer in model.modules() if isinstance(layer, AttentionLayerBase)]
    if not any(issubclass(layer.get_attn_backend(), TritonFp8Backend | Int4Backend) for layer in layers):
        raise ValueError(refusal("attention_kernels", "no layer of this model lets vLLM choose its attention"))


def _our_backend_and_shape(config: VllmConfig, layer_config: Any, num_heads: int | None) -> tuple[Any, str]:
    """snug's backend for this kind of layer, and the layer's key in the tuning tables."""
    from attention_backends.gqa_triton import SnugGqaBackend
    from attention_backends.kernels.gqa import cuda as gqa
    from attention_backends.kernels.mla import cuda as mla
    from attention_backends.mla_triton import SnugMlaBackend

    parallel = config.parallel_config
    num_heads = num_heads or config.model_config.get_num_attention_heads(parallel)
    if layer_config.use_mla:
        # Under context parallelism, a rank attends for the heads of its whole group.
        return SnugMlaBackend, mla.shape_name(num_heads * parallel.decode_context_parallel_size)
    group = num_heads // config.model_config.get_num_kv_heads(parallel)
    return SnugGqaBackend, gqa.shape_name(layer_config.head_size, group)


def _obstacle(config: VllmConfig, ours: Any, asked_for: Any, layer_config: Any) -> str | None:
    """Why snug's backend cannot serve the layer, or None if it can."""
    if asked_for is not None:
        return f"--attention-backend, or the model itself, asks for {asked_for.name}"
    if not ours.supports_kv_cache_dtype(layer_config.kv_cache_dtype):
        return f"it reads only an FP8 e4m3 cache, and --kv-cache-dtype is {layer_config.kv_cache_dtype}"
    if config.model_config.uses_alibi:
        return "the model has ALiBi"
    reasons = ours.validate_configuration(device_capability=None, **layer_config._asdict())
    return ", ".join(reasons) or None
