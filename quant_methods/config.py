"""`--quantization snug`: which method each layer gets."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase
from vllm.platforms import current_platform

from quant_methods.options import NAME, read_options


class SnugConfig(QuantizationConfig):
    """Serves unquantized checkpoints. A quantized one is handed back to its own method before this is built."""

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, *([torch.float32] if current_platform.is_cpu() else [])]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SnugConfig":
        return cls()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return NAME if user_quant == NAME else None

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        # Every vLLM process imports this module, with or without the flag; only a worker needs the layers.
        from vllm.model_executor.layers.attention import Attention, MLAAttention
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
        from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

        from quant_methods.experts import int4_method

        if isinstance(layer, LinearBase):
            return UnquantizedLinearMethod()
        if isinstance(layer, RoutedExperts):
            options = read_options(get_current_vllm_config().additional_config)
            return None if options.experts == "keep" else int4_method(layer.moe_config, options.group_size)
        if isinstance(layer, Attention | MLAAttention) and layer.kv_cache_dtype != "fp8_e5m2":
            return BaseKVCacheMethod(self)  # Loads the checkpoint's cache scales, which e5m2 does not take.
        return None
