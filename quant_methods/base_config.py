"""What all of snug's quantization configs share. Every vLLM process imports this module, so it imports little."""

from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase

from quant_methods.formats import SourceKind

# For each class of MLA layer, by name, the path to it from its decoder layer.
_MLA_PATHS = {"MLAAttention": "self_attn.mla_attn.mla_attn", "DeepseekV32Attention": "self_attn"}


class SnugBase(QuantizationConfig):
    """A mixin that goes before the checkpoint's own config class, so `super()` gives what vLLM would have done.

    It is not a wrapper, because vLLM's models test the type of a config.
    """

    source_kind: SourceKind
    mla_path: str | None = None  # It is known once an MLA layer has asked for its method.

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from quant_methods.layer_methods import method_for  # Only a worker needs it, and its imports are slow.

        self.mla_path = _MLA_PATHS.get(type(layer).__name__, self.mla_path)
        make_stock_method = partial(super().get_quant_method, layer, prefix)
        return method_for(layer, self, self.source_kind, make_stock_method)

    def get_cache_scale_mapper(self) -> Any:
        """Send MLA's cache scales to their layer. vLLM gives them a GQA layer's name, finds none, and drops them."""
        mapper = super().get_cache_scale_mapper()
        if self.mla_path is None:
            return mapper
        renamed = {f".self_attn.attn.{part}_scale": f".{self.mla_path}.{part}_scale" for part in ("q", "k", "v")}
        return mapper | type(mapper)(orig_to_new_suffix=renamed)
