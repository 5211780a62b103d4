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
        scales = (1.0, 1.0)
        if kv_cache.element_size() == 1:
            kv_cache, scales = kv_cache.view(torch.float8_e4m3fn), (layer._k_scale_float, layer._v_scale_float)
        if self.owns_cache:
            cpu.write(kv_cache, key, value, metadata.slot_mapping, *scales)
        cpu.attend(query, kv_cache, metadata.batch, output, self.scale, *scales, self.window, self.soft_cap)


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
        """Any, but a task reads one head, and is quickest where that head's part of a block is one run of bytes."""
        return tuple(sorted(KVCacheLayout, key=lambda layout: layout is not KVCacheLayout.LBHNC))

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % LANES == 0
