"""Finds the FP8 format that vLLM's best attention backends read for a model, or the reason why none does.

A trial is a copy of the engine's configuration with an FP8 cache, on which vLLM chooses backends as for real layers.
"""

import copy
from typing import Any, NamedTuple

from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform

PLAIN_FP8 = "fp8_e4m3"
PACKED_FP8 = "fp8_ds_mla"  # Sparse MLA's other format, with scales for each token and a 16-bit rotary part.
ANY_FP8 = "fp8"  # Every backend that has an FP8 format takes this name for it.

# These models have attention sinks without a key for them in config.json, as other models have.
_MODELS_WITH_UNDECLARED_SINKS = ("gpt_oss", "granite_swa", "granitemoe_swa")
_TRITON_FP8_CAPABILITY = 89  # The first compute capability at which Triton has e4m3.


class DefaultFormat(NamedTuple):
    cache_dtype: str  # A value of --kv-cache-dtype, where "auto" is the model's own dtype.
    obstacle: str = ""  # Why it is not FP8, if it is not.
    needs_fp8_prefill: bool = False


class _NoFp8Error(Exception):
    """Its text ends the sentence "The cache is not FP8, because"."""


def try_fp8_backends(config: VllmConfig) -> DefaultFormat:
    """This imports vLLM's backends, which starts CUDA. Call it through `ask_off_the_gpu`."""
    try:
        return _best_fp8_format(config)
    except _NoFp8Error as error:
        return DefaultFormat("auto", obstacle=str(error))


def with_models_rules(config: VllmConfig, cache_dtype: str) -> VllmConfig:
    """A copy to which vLLM has applied its rules for this architecture. They may name a format or a backend."""
    trial = copy.deepcopy(config)
    trial.cache_config.cache_dtype = cache_dtype
    trial.try_verify_and_update_config()
    return trial


def _best_fp8_format(config: VllmConfig) -> DefaultFormat:
    from vllm.model_executor.layers.attention.mla_attention import _canonicalize_sparse_mla_kv_cache_dtype

    try:
        targets_trial = with_models_rules(config, ANY_FP8)
    except ValueError as error:
        raise _NoFp8Error(f"vLLM refuses it for this model ({error})") from None
    trials = [targets_trial]
    drafters_trial = _drafters_trial(targets_trial)
    if drafters_trial is not None:
        trials.append(drafters_trial)

    best_backends = []
    for trial in trials:
        best_backends += _require_backends(trial, ANY_FP8)
    # A drafter shares its target's format, and only sparse MLA reads the packed one. So all must prefer it.
    if all(_canonicalize_sparse_mla_kv_cache_dtype(backend, ANY_FP8) == PACKED_FP8 for backend in best_backends):
        return DefaultFormat(PACKED_FP8)

    for trial in trials:
        _require_backends(trial, PLAIN_FP8)
    needs_fp8_prefill = _writes_fp8_only_from_fp8_prefill(targets_trial.model_config)
    if needs_fp8_prefill:
        _require_fp8_prefill(targets_trial)
    return DefaultFormat(PLAIN_FP8, needs_fp8_prefill=needs_fp8_prefill)


def _drafters_trial(targets_trial: VllmConfig) -> VllmConfig | None:
    """None unless there is a drafter with attention layers that follow the target's format."""
    speculation = targets_trial.speculative_config
    if speculation is None or speculation.kv_cache_dtype is not None:
        return None
    drafter = speculation.draft_model_config
    if drafter is None or drafter is speculation.target_model_config or speculation.method == "extract_hidden_states":
        return None
    trial = copy.copy(targets_trial)
    trial.model_config = drafter
    trial.attention_config = copy.copy(targets_trial.attention_config)
    trial.attention_config.backend = speculation.attention_backend
    return trial


def _require_backends(trial: VllmConfig, cache_dtype: str) -> list[Any]:
    """The backend that vLLM would choose for each of the model's head sizes."""
    return [_require_backend(trial, cache_dtype, head_size) for head_size in _head_sizes(trial.model_config)]


def _require_backend(trial: VllmConfig, cache_dtype: str, head_size: int) -> Any:
    from vllm.v1.attention.selector import get_attn_backend

    model = trial.model_config
    device = current_platform.get_device_name()
    try:
        with set_current_vllm_config(trial):
            backend = get_attn_backend(
                head_size,
                model.dtype,
                cache_dtype,
                use_mla=model.use_mla,
                use_sparse=model.use_mla and is_sparse(model),
                has_sink=not model.use_mla and has_sinks(model),
                use_mm_prefix=model.is_mm_prefix_lm,
                num_heads=model.get_num_attention_heads(trial.parallel_config) if model.use_mla else None,
            )
    except ValueError:
        named_backend = trial.attention_config.backend
        if named_backend:
            raise _NoFp8Error(f"the backend {named_backend.name} cannot read it for this model on {device}") from None
        raise _NoFp8Error(f"none of vLLM's backends reads it for this model on {device}") from None

    # vLLM's Triton backends accept the format on any GPU, and refuse it only when a layer is built.
    is_stock_triton = backend.__module__.startswith("vllm.") and backend.get_name().startswith("TRITON")
    if is_stock_triton and not current_platform.has_device_capability(_TRITON_FP8_CAPABILITY):
        raise _NoFp8Error(f"this model needs the backend {backend.get_name()}, and Triton has no FP8 on {device}")
    return backend


def _head_sizes(model: ModelConfig) -> set[int]:
    architecture = model.model_arch_config  # An index gives one layer's settings.
    head_sizes = {architecture[layer].head_size for layer in range(architecture.total_num_hidden_layers)}
    return head_sizes or {architecture.head_size}


def is_sparse(model: ModelConfig) -> bool:
    return bool(model.hf_text_config.to_dict().get("index_topk"))


def has_sinks(model: ModelConfig) -> bool:
    """vLLM learns this only as it builds a layer, so this goes by config.json."""
    settings = model.hf_text_config.to_dict()
    if settings["model_type"] in _MODELS_WITH_UNDECLARED_SINKS:
        return True
    return any(value for key, value in settings.items() if "sink" in key)


def _writes_fp8_only_from_fp8_prefill(model: ModelConfig) -> bool:
    """True of Kimi Linear and Kimi K3, which have an MLA layer of their own."""
    return model.hf_text_config.model_type == "kimi_linear"


def _require_fp8_prefill(trial: VllmConfig) -> None:
    from vllm.model_executor.layers.attention.mla_attention import backend_supports_prefill_query_quantization

    # vLLM caches this function's answer, which would outlast the trial. `__wrapped__` is the function without that.
    with set_current_vllm_config(trial):
        is_supported = backend_supports_prefill_query_quantization.__wrapped__()
    if not is_supported:
        device = current_platform.get_device_name()
        raise _NoFp8Error(f"this model then needs FP8 prefill, which its prefill backend lacks on {device}")
