"""Grouped-query attention on snug's CPU kernel."""

from typing import Any, ClassVar

import torch
from vllm.v1.kv_cache_layout import KVCacheLayout

from attention_backends.gqa import GqaBackend, GqaImpl, GqaMetadata, GqaMetadataBuilder
from attention_backends.kernels.gqa import cpu
from quant_methods.formats import FP8_CACHES
from quant_methods.kernels.simd.vectors import LANES


class CpuGqaImpl(GqaImpl):
    refusal = "snug's CPU attention does not support {}; serve this model on a GPU."

    def attend(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        metadata: GqaMetadata,
        output: torch.Tensor,
    ) -> None:
        if kv_cache.element_size() == 1:  # vLLM allocates an FP8 cache as bytes.
            kv_cache = kv_cache.view(torch.float8_e4m3fn)
            k_scale = layer._k_scale_float
            v_scale = layer._v_scale_float
        else:
            k_scale = 1.0
            v_scale = 1.0
        if self.owns_cache:
            cpu.write(kv_cache, key, value, metadata.slot_mapping, k_scale, v_scale)
        variants = (self.window, self.logits_soft_cap, self.sinks)
        cpu.attend(query, kv_cache, metadata.batch, output, self.scale, k_scale, v_scale, *variants)


class CpuGqaBackend(GqaBackend):
    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", "float16", *FP8_CACHES]

    @staticmethod
    def get_name() -> str:
        return "CPU_ATTN"

    @staticmethod
    def get_impl_cls() -> type[GqaImpl]:
        return CpuGqaImpl

    @staticmethod
    def get_builder_cls() -> type[GqaMetadataBuilder]:
        return GqaMetadataBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """All of them. The first keeps each head's part of a block together, which is quickest for a task to read."""
        others = [layout for layout in KVCacheLayout if layout is not KVCacheLayout.LBHNC]
        return (KVCacheLayout.LBHNC, *others)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % LANES == 0
