"""The `attention_kernels` option. Every vLLM process imports this module; only a worker needs the backends."""

from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig, get_current_vllm_config
from vllm.platforms import current_platform

from quant_methods.options import given_options, read_options


def choose_backend(stock: Callable[..., Any], backend: Any, attn_selector_config: Any, **others: Any) -> Any:
    """`stock` is vLLM's own choice for a layer, and `backend` is what the user or the model has asked it for."""
    config = get_current_vllm_config()

    def vllms() -> Any:
        return stock(backend, attn_selector_config, **others)

    if given_options(config.additional_config) is None or not current_platform.is_cuda():
        return vllms()
    from quant_methods.kernel_choice import takes_snugs_kernel

    ours, shape = _candidate(config, attn_selector_config, others["num_heads"])
    obstacle = _obstacle(config, ours, backend, attn_selector_config)
    return ours if takes_snugs_kernel("attention_kernels", shape, obstacle, lambda: vllms().__name__) else vllms()


def require_honoured(config: VllmConfig, model: Any) -> None:
    """Some models name their own backend, or have no attention, and never come to `choose_backend`."""
    from attention_backends.paged import PagedFp8Backend
    from quant_methods.kernel_choice import refusal

    if read_options(config.additional_config).attention_kernels == "snug" and current_platform.is_cuda():
        backends = (getattr(layer, "attn_backend", None) for layer in model.modules())
        if not any(isinstance(backend, type) and issubclass(backend, PagedFp8Backend) for backend in backends):
            raise ValueError(refusal("attention_kernels", "no layer of this model lets vLLM choose its attention"))


def _candidate(config: VllmConfig, layer: Any, heads: int | None) -> tuple[Any, str]:
    from attention_backends.gqa_triton import SnugGqaBackend
    from attention_backends.kernels.gqa import cuda as gqa
    from attention_backends.kernels.mla import cuda as mla
    from attention_backends.mla_triton import SnugMlaBackend

    model, parallel = config.model_config, config.parallel_config
    heads = heads or model.get_num_attention_heads(parallel)
    if layer.use_mla:
        return SnugMlaBackend, mla.shape_name(heads * parallel.decode_context_parallel_size)
    return SnugGqaBackend, gqa.shape_name(layer.head_size, heads // model.get_num_kv_heads(parallel))


def _obstacle(config: VllmConfig, ours: Any, asked_for: Any, layer: Any) -> str | None:
    if asked_for is not None:
        return f"--attention-backend, or the model itself, asks for {asked_for.name}"
    if not ours.supports_kv_cache_dtype(layer.kv_cache_dtype):
        return f"it reads only an FP8 e4m3 cache, and --kv-cache-dtype is {layer.kv_cache_dtype}"
    if config.model_config.uses_alibi:
        return "the model has ALiBi"
    return ", ".join(ours.validate_configuration(device_capability=None, **layer._asdict())) or None
