"""Grouped-query attention on snug's Triton kernels."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import max_decode_query_len

from attention_backends.gqa import CapturedBuilder, GqaBackend, GqaImpl, GqaMetadata, GqaMetadataBuilder
from attention_backends.kernels.gqa import cuda
from attention_backends.kernels.triton_attention.launch import Tile
from attention_backends.kernels.triton_attention.write import write
from attention_backends.triton_base import TritonFp8Backend
from quant_methods.kernel_choice import refusal
from quant_methods.kernels.tuning.tiles import Tiers, gpu_of


class SnugGqaImpl(GqaImpl):
    refusal = refusal("attention_kernels", "the model has {}")
    tiers: Tiers[Tile] | None = None  # The first call chooses the tiles, and builds them all.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.max_decode_len = max_decode_query_len(get_current_vllm_config())

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: torch.Tensor
    ) -> None:
        if kv_cache.numel():
            write(kv_cache, key, value, slot_mapping, layer._k_scale, layer._v_scale)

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
        def run(tiers: Tiers[Tile]) -> None:
            cuda.attend(
                query,
                kv_cache,
                metadata.batch,
                output,
                scale=self.scale,
                k_scale=layer._k_scale,
                v_scale=layer._v_scale,
                window=self.window,
                soft_cap=self.logits_soft_cap,
                max_decode_len=self.max_decode_len,
                max_query_len=metadata.max_query_len,
                tiers=tiers,
                sinks=self.sinks,
            )

        if self.tiers is None:
            group = self.num_heads // self.num_kv_heads
            self.tiers = cuda.tiles(gpu_of(query.device), self.head_size, group).warmed(run)
        run(self.tiers)


class SnugGqaBackend(TritonFp8Backend, GqaBackend):
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "TRITON_ATTN"

    @staticmethod
    def get_impl_cls() -> type[GqaImpl]:
        return SnugGqaImpl

    @staticmethod
    def get_builder_cls() -> type[GqaMetadataBuilder]:
        return CapturedBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(cuda.HEAD_SIZES)
