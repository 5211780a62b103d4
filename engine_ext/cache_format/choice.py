"""What `--kv-cache-dtype auto` means under the flag: FP8 where the model and the device allow it, or else 16 bits."""

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from engine_ext.cache_format.fp8_trial import (
    ANY_FP8,
    PACKED_FP8,
    PLAIN_FP8,
    DefaultFormat,
    try_fp8_backends,
    with_models_rules,
)
from engine_ext.cache_format.int4 import prepare_int4_cache
from engine_ext.cache_format.off_the_gpu import ask_off_the_gpu
from quant_methods.formats import HANDOFF_FORMATS, INT4_CACHE
from quant_methods.options import NAME, Options

# This key of `additional_config`, which reaches every rank, says how the format was chosen. It is there only under
# the flag, and holds "is_default" and "obstacle".
_CHOICE_KEY = f"{NAME}_cache"


def choose_cache_format(config: VllmConfig, options: Options) -> None:
    """Sets the cache's format if the user has not. For a prefill pool, sets the format that it hands over instead."""
    config.additional_config[_CHOICE_KEY] = {"is_default": False, "obstacle": ""}
    if INT4_CACHE in (config.cache_config.cache_dtype, options.decode_cache):
        if options.role == "prefill":
            _hand_over_int4(config)
        prepare_int4_cache(config, options)
        return
    if config.speculative_config and config.speculative_config.kv_cache_dtype == INT4_CACHE:
        raise ValueError(f"A drafter cannot have the 4-bit cache alone; give --kv-cache-dtype {INT4_CACHE} instead.")
    model = config.model_config
    if model.attn_type == "encoder_only" or model.is_attention_free:  # Neither has keys and values to keep.
        return

    if options.role == "prefill":
        given = config.additional_config[NAME]
        if "decode_cache" not in given:
            given["decode_cache"] = _decode_pools_format(config, options)
    elif config.cache_config.cache_dtype == "auto":
        default = _default_format(config, options)
        config.cache_config.cache_dtype = default.cache_dtype
        if default.needs_fp8_prefill:
            config.attention_config.use_prefill_query_quantization = True
        config.additional_config[_CHOICE_KEY] = {"is_default": True, "obstacle": default.obstacle}


def _hand_over_int4(config: VllmConfig) -> None:
    """A prefill pool packs from 16 bits, which is also where its attention is fastest and most accurate."""
    given = config.additional_config[NAME]
    own_format = config.cache_config.cache_dtype
    dtype_name = str(config.model_config.dtype).removeprefix("torch.")
    if given.setdefault("decode_cache", INT4_CACHE) != INT4_CACHE or own_format not in (INT4_CACHE, "auto", dtype_name):
        raise ValueError(
            f"A prefill pool cannot send {given['decode_cache']} blocks from a {own_format} cache; give both pools "
            f'--kv-cache-dtype {INT4_CACHE}, and remove the snug option "decode_cache".'
        )
    if own_format == INT4_CACHE:
        config.cache_config.cache_dtype = "auto" if dtype_name == "float32" else dtype_name


def decoding_format(config: VllmConfig) -> str:
    """The format from which this engine's tokens are decoded. A prefill pool's blocks must be in its basis."""
    return config.additional_config[NAME].get("decode_cache", config.cache_config.cache_dtype)


def is_default_format(config: VllmConfig) -> bool:
    """Whether snug chose the cache's format, not the user or the checkpoint."""
    if _CHOICE_KEY not in config.additional_config:
        return False
    return config.additional_config[_CHOICE_KEY]["is_default"]


def obstacle_to_fp8(config: VllmConfig) -> str:
    """Why the default format has 16 bits. Empty if it is FP8, or if the user chose the format."""
    if _CHOICE_KEY not in config.additional_config:
        return ""
    return config.additional_config[_CHOICE_KEY]["obstacle"]


def _decode_pools_format(config: VllmConfig, options: Options) -> str:
    """The format that a decode pool would choose for itself, given this prefill pool's arguments."""
    own_format = config.cache_config.cache_dtype
    if own_format in (PLAIN_FP8, PACKED_FP8):  # The checkpoint or the user asks both pools for it.
        return own_format
    cache_dtype = _default_format(config, options).cache_dtype
    if cache_dtype == "auto":
        cache_dtype = str(config.model_config.dtype).removeprefix("torch.")
    return HANDOFF_FORMATS.get(cache_dtype, PLAIN_FP8)


def _default_format(config: VllmConfig, options: Options) -> DefaultFormat:
    from vllm.transformers_utils.deepseek_v4_utils import get_compress_ratios

    # snug's own kernels read this format on any device, and refuse by name what they cannot serve.
    if current_platform.is_cpu() or options.attention_kernels == "snug":
        return DefaultFormat(PLAIN_FP8)

    models_own_format = with_models_rules(config, "auto").cache_config.cache_dtype
    if models_own_format != "auto":
        return DefaultFormat(models_own_format)
    if get_compress_ratios(config.model_config.hf_text_config):  # DeepSeek V4's layers bring their own backends.
        return DefaultFormat(ANY_FP8)

    try:
        return ask_off_the_gpu(lambda: try_fp8_backends(config))
    except ChildProcessError as error:
        raise ValueError(
            f"snug could not ask vLLM's backends for an FP8 cache; name a --kv-cache-dtype.\n{error}"
        ) from None
