"""The grouped-query backend for the CPU. On CUDA, vLLM's own choice reads the FP8 cache."""

from typing import Any, ClassVar, NamedTuple

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

from attention_backends.kernels.gqa import cpu
from attention_backends.kernels.gqa.reference import Batch
from quant_methods.kernels.vectors import LANES


class GqaMetadata(NamedTuple):
    batch: Batch
    slot_mapping: torch.Tensor


class GqaMetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # Abstract in vLLM.
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> GqaMetadata:
        common = common_attn_metadata
        if common.causal is not True:
            raise ValueError("snug's CPU attention is causal only; serve this model on a GPU.")
        return GqaMetadata(
            Batch(common.query_start_loc, common.seq_lens, common.block_table_tensor), common.slot_mapping
        )


class GqaImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        **extras: Any,
    ) -> None:
        for feature, value in {"ALiBi": alibi_slopes, **extras}.items():
            if value is not None:
                raise ValueError(f"snug's CPU attention does not support {feature}; serve this model on a GPU.")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.window, self.soft_cap = float(scale), sliding_window or 0, float(logits_soft_cap or 0)
        self.kv_cache_dtype = kv_cache_dtype
        self.owns_cache = kv_sharing_target_layer_name is None

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: GqaMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if value is not None and value.shape[-1] != self.head_size:
            raise ValueError("snug's CPU attention needs keys and values of one size; serve this model on a GPU.")
        if attn_metadata is None:  # vLLM is profiling memory, and there is no cache yet.
            return output.zero_()
        scales = (1.0, 1.0)
        if kv_cache.element_size() == 1:
            kv_cache, scales = kv_cache.view(torch.float8_e4m3fn), (layer._k_scale_float, layer._v_scale_float)
        if self.owns_cache:
            cpu.write(kv_cache, key, value, attn_metadata.slot_mapping, *scales)
        cpu.attend(query, kv_cache, attn_metadata.batch, output, self.scale, *scales, self.window, self.soft_cap)
        return output


class GqaBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", "float16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return "CPU_ATTN"  # A stock name: a spawned engine unpickles the enum before any plugin has run.

    @staticmethod
    def get_impl_cls() -> type[GqaImpl]:
        return GqaImpl

    @staticmethod
    def get_builder_cls() -> type[GqaMetadataBuilder]:
        return GqaMetadataBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % LANES == 0

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True
