"""The config that vLLM finds under `--quantization snug`.

Every vLLM process imports this module, with or without the flag, so it imports little.
"""

from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.platforms import current_platform

from quant_methods.base_config import SnugBase
from quant_methods.options import NAME


class _UnquantizedConfig(QuantizationConfig):
    """Stands where a quantized checkpoint's own config class would. It has no method for any layer."""

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> None:
        return None


class SnugConfig(SnugBase, _UnquantizedConfig):
    """Serves an unquantized checkpoint. For a quantized one, vLLM calls `from_config`, which gives another class."""

    source_kind = "unquantized"

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        if current_platform.is_cpu():
            return [torch.bfloat16, torch.float16, torch.float32]
        return [torch.bfloat16, torch.float16]

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        """`config` is the `quantization_config` of the checkpoint's config.json."""
        from quant_methods.checkpoint_configs import CONFIG_CLASSES  # Its imports are slow.

        return CONFIG_CLASSES[config["quant_method"]].from_config(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """Let the flag stand even though the checkpoint names another method."""
        return NAME if user_quant == NAME else None
