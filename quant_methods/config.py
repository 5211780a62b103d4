"""`--quantization snug`. Every vLLM process imports this module, with or without the flag; only a worker needs more."""

from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase
from vllm.platforms import current_platform

from quant_methods.options import NAME


class SnugBase(QuantizationConfig):
    """Goes over a checkpoint's own config. Not a wrapper, because vLLM's models test a config's type."""

    mla_path: str | None = None  # From a decoder layer to its MLA layer.

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from quant_methods.sources import method_for

        return method_for(self, layer, partial(super().get_quant_method, layer, prefix))

    def get_cache_scale_mapper(self) -> Any:
        """vLLM gives MLA's cache scales the name of a GQA layer's, finds no such layer, and drops them."""
        mapper = super().get_cache_scale_mapper()
        renamed = {f".self_attn.attn.{part}_scale": f".{self.mla_path}.{part}_scale" for part in "qkv"}
        return mapper | type(mapper)(orig_to_new_suffix=renamed) if self.mla_path else mapper


class _Unquantized(QuantizationConfig):
    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> None:
        return None


class SnugConfig(SnugBase, _Unquantized):
    """Serves unquantized checkpoints. A quantized one gets a subclass of its own config."""

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, *([torch.float32] if current_platform.is_cpu() else [])]

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        from quant_methods.sources import CONFIGS

        return CONFIGS[config["quant_method"]].from_config(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return NAME if user_quant == NAME else None
