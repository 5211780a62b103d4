"""The configs of FP8 and INT4 checkpoints. Each is a subclass of vLLM's own, whose methods still load the tensors."""

from typing import Any, Self

from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.fp8 import Fp8Config

from quant_methods.base_config import SnugBase
from quant_methods.formats import source_of


class SnugFp8Config(SnugBase, Fp8Config):
    source_kind = "fp8"


class SnugCompressedTensorsConfig(SnugBase, CompressedTensorsConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        quant_config = super().from_config(config)
        quant_config.source_kind = source_of(config).kind
        return quant_config


# By the `quant_method` in the checkpoint's config.json.
CONFIG_CLASSES = {"fp8": SnugFp8Config, "compressed-tensors": SnugCompressedTensorsConfig}
