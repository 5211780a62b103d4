"""What `--kv-cache-dtype auto` means under the flag: FP8 where this model and device can, and 16 bits elsewhere."""

import copy
from typing import Any, NamedTuple

from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform

from engine_ext.extend.off_the_gpu import ask_off_the_gpu
from quant_methods.formats import HANDOFF_FORMATS
from quant_methods.options import NAME, Options

# In `additional_config`, which reaches every rank. Only the flag puts it there.
_CHOICE = f"{NAME}_cache"

_PLAIN, _PACKED = "fp8_e4m3", "fp8_ds_mla"
_ANY_FP8 = "fp8"  # Every backend that has an FP8 format takes this name for it.
_UNDECLARED_SINKS = ("gpt_oss", "granite_swa", "granitemoe_swa")  # Other models' configurations have a key for them.


class _Default(NamedTuple):
    format: str  # "auto" is the model's own dtype.
    obstacle: str = ""  # To FP8.
    needs_fp8_prefill: bool = False


class _NoFp8(Exception):
    """Its text ends the sentence "The cache is not FP8, because"."""


def choose_cache_format(config: VllmConfig, options: Options) -> None:
    choice = config.additional_config[_CHOICE] = {"is_default": False, "obstacle": ""}
    model, cache = config.model_config, config.cache_config
    if model.attn_type == "encoder_only" or model.is_attention_free:  # Neither has keys and values to keep.
        return
    if options.role == "prefill":
        if "decode_cache" not in config.additional_config[NAME]:
            config.additional_config[NAME]["decode_cache"] = _decode_pools_format(config, options)
    elif cache.cache_dtype == "auto":
        default = _default(config, options)
        cache.cache_dtype = default.format
        config.attention_config.use_prefill_query_quantization |= default.needs_fp8_prefill
        choice.update(is_default=True, obstacle=default.obstacle)


def is_default_format(config: VllmConfig) -> bool:
    return _CHOICE in config.additional_config and config.additional_config[_CHOICE]["is_default"]


def obstacle_to_fp8(config: VllmConfig) -> str:
    """Why the default is 16 bits. Empty if it is not, or if the user chose the format."""
    return config.additional_config[_CHOICE]["obstacle"] if _CHOICE in config.additional_config else ""


def _decode_pools_format(config: VllmConfig, options: Options) -> str:
    if config.cache_config.cache_dtype in (_PLAIN, _PACKED):  # The checkpoint or the user asks both pools for it.
        return config.cache_config.cache_dtype
    name = _default(config, options).format
    if name == "auto":
        name = str(config.model_config.dtype).removeprefix("torch.")
    return HANDOFF_FORMATS.get(name, _PLAIN)


def _default(config: VllmConfig, options: Options) -> _Default:
    from vllm.transformers_utils.deepseek_v4_utils import get_compress_ratios

    # snug's own kernels read this format on any device, and refuse by name what they cannot serve.
    if current_platform.is_cpu() or options.attention_kernels == "snug":
        return _Default(_PLAIN)
    if (models_own := _after_models_rules(config, "auto").cache_config.cache_dtype) != "auto":
        return _Default(models_own)
    if get_compress_ratios(config.model_config.hf_text_config):  # DeepSeek V4's layers bring their own backends.
        return _Default(_ANY_FP8)
    try:
        return ask_off_the_gpu(lambda: _fp8_or_16_bits(config))
    except ChildProcessError as error:
        raise ValueError(
            f"snug could not ask vLLM's backends for an FP8 cache; name a --kv-cache-dtype.\n{error}"
        ) from None


def _fp8_or_16_bits(config: VllmConfig) -> _Default:
    try:
        return _best_fp8(config)
    except _NoFp8 as obstacle:
        return _Default("auto", str(obstacle))


def _after_models_rules(config: VllmConfig, cache_format: str) -> VllmConfig:
    """A copy, to which vLLM has applied its rules for this architecture. They may name a format or a backend."""
    trial = copy.deepcopy(config)
    trial.cache_config.cache_dtype = cache_format
    trial.try_verify_and_update_config()
    return trial


def _best_fp8(config: VllmConfig) -> _Default:
    from vllm.model_executor.layers.attention.mla_attention import _canonicalize_sparse_mla_kv_cache_dtype

    try:
        trial = _after_models_rules(config, _ANY_FP8)
    except ValueError as error:
        raise _NoFp8(f"vLLM refuses it for this model ({error})") from None
    trials = [trial, *_drafters_trials(trial)]
    best = [backend for each in trials for backend in _backends(each, _ANY_FP8)]
    # A drafter shares the format, and only sparse MLA reads the packed one.
    if all(_canonicalize_sparse_mla_kv_cache_dtype(backend, _ANY_FP8) == _PACKED for backend in best):
        return _Default(_PACKED)
    for each in trials:
        _backends(each, _PLAIN)
    return _Default(_PLAIN, needs_fp8_prefill=_needs_fp8_prefill(trial))


def _drafters_trials(target: VllmConfig) -> list[VllmConfig]:
    """Empty unless a drafter has attention layers that follow the target's format."""
    speculation = target.speculative_config
    if speculation is None or speculation.kv_cache_dtype is not None:
        return []
    drafter = speculation.draft_model_config
    if drafter is None or drafter is speculation.target_model_config or speculation.method == "extract_hidden_states":
        return []
    trial = copy.copy(target)
    trial.model_config = drafter
    trial.attention_config = copy.copy(target.attention_config)
    trial.attention_config.backend = speculation.attention_backend
    return [trial]


def _backends(config: VllmConfig, cache_format: str) -> list[Any]:
    """The one that vLLM would choose for each kind of layer."""
    from vllm.v1.attention.selector import get_attn_backend

    model, device = config.model_config, current_platform.get_device_name()
    backends = []
    for head_size in _head_sizes(model):
        try:
            with set_current_vllm_config(config):
                backend = get_attn_backend(
                    head_size,
                    model.dtype,
                    cache_format,
                    use_mla=model.use_mla,
                    use_sparse=model.use_mla and _is_sparse(model),
                    has_sink=not model.use_mla and _has_sinks(model),
                    use_mm_prefix=model.is_mm_prefix_lm,
                    num_heads=model.get_num_attention_heads(config.parallel_config) if model.use_mla else None,
                )
        except ValueError:
            if asked_for := config.attention_config.backend:
                raise _NoFp8(f"the backend {asked_for.name} cannot read it for this model on {device}") from None
            raise _NoFp8(f"none of vLLM's backends reads it for this model on {device}") from None
        # These accept the format here, and refuse it only when a layer is built.
        is_vllms_triton = backend.__module__.startswith("vllm.") and backend.get_name().startswith("TRITON")
        if is_vllms_triton and not current_platform.has_device_capability(89):
            raise _NoFp8(f"this model needs the backend {backend.get_name()}, and Triton has no FP8 on {device}")
        backends.append(backend)
    return backends


def _head_sizes(model: ModelConfig) -> set[int]:
    layers = model.model_arch_config
    return {layers[index].head_size for index in range(layers.total_num_hidden_layers)} or {layers.head_size}


def _is_sparse(model: ModelConfig) -> bool:
    return bool(model.hf_text_config.to_dict().get("index_topk"))


def _has_sinks(model: ModelConfig) -> bool:
    """vLLM learns this only as it builds a layer."""
    settings = model.hf_text_config.to_dict()
    return settings["model_type"] in _UNDECLARED_SINKS or any("sink" in key and settings[key] for key in settings)


def _needs_fp8_prefill(config: VllmConfig) -> bool:
    """Kimi Linear and Kimi K3 have an MLA layer of their own, which writes an FP8 cache only from FP8 prefill."""
    from vllm.model_executor.layers.attention.mla_attention import backend_supports_prefill_query_quantization

    if config.model_config.hf_text_config.model_type != "kimi_linear":
        return False
    with set_current_vllm_config(config):
        if backend_supports_prefill_query_quantization.__wrapped__():  # vLLM's cache would outlast this trial.
            return True
    device = current_platform.get_device_name()
    raise _NoFp8(f"this model then needs FP8 prefill, which its prefill backend lacks on {device}")
