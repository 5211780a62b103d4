"""MLA's decode and cache write on snug's Triton kernels. Prefill stays on vLLM's."""

from typing import Any

import torch
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.mla import cuda
from attention_backends.kernels.triton_attention.launch import Tile
from attention_backends.triton_base import TritonFp8Backend
from quant_methods.kernels.tuning.tiles import Tiers, gpu_of


class SnugMlaBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.UNIFORM

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Under context parallelism, a rank's own lengths are computed from the buffers, and so would go stale.
        self.supports_draft_decode_metadata_update = self.dcp_world_size == 1

    def update_draft_decode_metadata(self, metadata: MLACommonMetadata) -> None:
        """The metadata holds the runner's buffers themselves, so there is nothing to update."""


class SnugMlaImpl(MLACommonImpl):
    supports_pcp = False
    supports_dcp = True
    can_return_lse_for_decode = True
    tiers: Tiers[Tile] | None = None  # The first call chooses the tiles, and builds them all.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_quant_query_input = False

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
            cuda.write(kv_cache, kv_c_normed, k_pe.squeeze(1), slot_mapping.flatten(), k_scale)

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, ...],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: MLACommonMetadata,
        layer: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        query, query_rope = q.tensor_split([cuda.LATENT_SIZE], -1) if isinstance(q, torch.Tensor) else q
        num_tokens, num_heads, _ = query.shape
        num_requests = attn_metadata.num_decodes
        decode = attn_metadata.decode
        batch = Batch(attn_metadata.query_start_loc[: num_requests + 1], decode.seq_lens, decode.block_table)
        out = query.new_empty(query.shape)
        lse = query.new_empty(num_tokens, num_heads, dtype=torch.float32)

        def run(tiers: Tiers[Tile]) -> None:
            cuda.attend(
                query,
                query_rope,
                kv_c_and_k_pe_cache,
                batch,
                out,
                lse,
                scale=self.scale,
                k_scale=layer._k_scale,
                max_query_len=num_tokens // num_requests,  # Every request has that many, or is padding.
                tiers=tiers,
            )

        if self.tiers is None:
            self.tiers = cuda.tiles(gpu_of(query.device), num_heads).warmed(run)
        run(self.tiers)
        return out, lse


class SnugMlaBackend(TritonFp8Backend, MLACommonBackend):
    @staticmethod
    def get_impl_cls() -> type[SnugMlaImpl]:
        return SnugMlaImpl

    @staticmethod
    def get_builder_cls() -> type[SnugMlaBuilder]:
        return SnugMlaBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [cuda.LATENT_SIZE + cuda.ROPE_SIZE]
