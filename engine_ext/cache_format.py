"""What `--kv-cache-dtype auto` means under the flag."""

from vllm.config import VllmConfig

from quant_methods.options import Options


def choose_cache_format(config: VllmConfig, options: Options) -> None:
    is_encoder = config.model_config.attn_type == "encoder_only"  # An encoder has no cache.
    if config.cache_config.cache_dtype == "auto" and options.role != "prefill" and not is_encoder:
        config.cache_config.cache_dtype = "fp8_e4m3"
