"""MLA and sparse MLA on snug's CPU kernel. Prefill reads the cache too, with the key projection in the query."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, MLAAttentionImpl

from attention_backends.kernels.mla import cpu
from attention_backends.mla import MlaMetadata, MlaMetadataBuilder
from engine_ext.cpu.layers.gqa import CpuGqaBackend
from quant_methods.kernels.simd.vectors import LANES


def _cache_and_scale(cache: torch.Tensor, k_scale: torch.Tensor) -> tuple[torch.Tensor, float]:
    """vLLM allocates an FP8 cache as bytes. Any other cache has its own type, and no scale."""
    if cache.element_size() == 1:
        return cache.view(torch.float8_e4m3fn), float(k_scale)
    return cache, 1.0


class CpuMlaImpl(MLAAttentionImpl):
    supports_pcp = False
    supports_dense_mha_prefill = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        kv_lora_rank: int,
        topk_indices_buffer: torch.Tensor | None = None,
        **others: Any,
    ) -> None:
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.kv_lora_rank = kv_lora_rank
        self.topk_indices_buffer = topk_indices_buffer  # Where a sparse model's indexer leaves its choice.

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel():
            cache, scale = _cache_and_scale(kv_cache, k_scale)
            cpu.write(cache, kv_c_normed, k_pe, slot_mapping, scale)

    def forward_mqa(
        self,
        q: tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: MlaMetadata,
        layer: Any,
    ) -> tuple[torch.Tensor, None]:
        cache, k_scale = _cache_and_scale(kv_c_and_k_pe_cache, layer._k_scale)
        query_latent, query_rope = q
        query = torch.cat([query_latent, query_rope], -1)
        out = query_latent.new_empty(query_latent.shape)
        if self.topk_indices_buffer is None:
            cpu.attend(query, cache, attn_metadata.decode.batch, out, self.scale, k_scale)
        else:
            chosen = self.topk_indices_buffer[: len(query)]
            cpu.attend_sparse(query, cache, attn_metadata.decode.batch, chosen, out, self.scale, k_scale)
        return out, None


class CpuSparseMlaImpl(CpuMlaImpl):
    is_sparse = True

    def record_logical_topk_ready(self) -> None:
        """On the CPU there is no other stream to tell that the indexer has finished."""


class CpuMlaBackend(AttentionBackend):
    supported_dtypes: ClassVar = CpuGqaBackend.supported_dtypes
    supported_kv_cache_dtypes: ClassVar = CpuGqaBackend.supported_kv_cache_dtypes

    @staticmethod
    def get_name() -> str:
        return "CPU_MLA"

    @staticmethod
    def get_impl_cls() -> type[CpuMlaImpl]:
        return CpuMlaImpl

    @staticmethod
    def get_builder_cls() -> type[MlaMetadataBuilder]:
        return MlaMetadataBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % (2 * LANES) == 0


class CpuSparseMlaBackend(CpuMlaBackend):
    @staticmethod
    def get_impl_cls() -> type[CpuMlaImpl]:
        return CpuSparseMlaImpl

    @classmethod
    def is_sparse(cls) -> bool:
        return True
