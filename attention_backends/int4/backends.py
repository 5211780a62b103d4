"""The attention backends of the 4-bit cache. None of vLLM's kernels reads it, so these serve prefill too."""

import importlib
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, MLAAttentionImpl, MultipleOf, max_decode_query_len
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from attention_backends.gqa import CapturedBuilder, GqaImpl, GqaMetadata
from attention_backends.int4.specs import packed_spec
from attention_backends.kernels.int4.layout import BLOCK_MULTIPLE, SLOTS_PER_FP16_ROW, Caches, RowShape
from attention_backends.mla import MlaMetadata, MlaMetadataBuilder
from quant_methods.formats import INT4_CACHE, int4_cache_refusal
from quant_methods.kernels.tuning.tiles import Tiers, gpu_of

# Each imports what the other's machine need not load: numba, or Triton.
kernels = importlib.import_module(f"attention_backends.kernels.int4.{current_platform.device_type}")


class Int4Impl:
    """What GQA and MLA share."""

    recent_name: str  # `add_recent_layers` sets it.
    scale: float
    tiers: Tiers[Any] | None = None  # On a GPU, the first call chooses the tiles, and builds them all.

    def set_row_shape(self, shape: RowShape) -> None:
        if not kernels.supports(shape):
            sizes = f"{shape.head_size} with a rotary part of {shape.rope_size}" if shape.rope_size else shape.head_size
            raise ValueError(int4_cache_refusal(f"heads of size {sizes}"))
        self.row_shape = shape
        self.max_decode_len = max_decode_query_len(get_current_vllm_config())

    def write_recent(self, first: torch.Tensor, second: torch.Tensor, packed: torch.Tensor) -> None:
        """Takes keys and values, or latents and rotary parts."""
        _, _, recent, slots = get_attention_context(self.recent_name)
        kernels.write_recent(Caches(self.row_shape, packed, recent), first, second, slots)

    def pack_and_attend(
        self,
        query: torch.Tensor,
        query_rope: torch.Tensor | None,
        packed: torch.Tensor,
        metadata: GqaMetadata,
        out: torch.Tensor,
    ) -> None:
        recent_metadata, _, recent, _ = get_attention_context(self.recent_name)
        caches = Caches(self.row_shape, packed, recent)
        kernels.pack(caches, recent_metadata.batch, metadata.slot_mapping)
        arguments = (query, query_rope, caches, metadata.batch, recent_metadata.batch.block_table, out, self.scale)
        if current_platform.is_cpu():
            kernels.attend(*arguments)
            return

        def run(tiers: Tiers[Any]) -> None:
            kernels.attend(*arguments, self.max_decode_len, metadata.max_query_len, tiers)

        if self.tiers is None:
            group = query.shape[1] // packed.shape[1]
            self.tiers = kernels.tiles(gpu_of(query.device), self.row_shape, group).warmed(run)
        run(self.tiers)


class Int4GqaImpl(Int4Impl, GqaImpl):
    refusal = int4_cache_refusal("{}")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.logits_soft_cap:
            raise ValueError(int4_cache_refusal("a soft cap on attention's scores"))
        self.set_row_shape(RowShape(self.head_size))

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: torch.Tensor
    ) -> None:
        if kv_cache.numel():
            self.write_recent(key, value, kv_cache)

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
        self.pack_and_attend(query, None, kv_cache, metadata, output)


class Int4MlaImpl(Int4Impl, MLAAttentionImpl):
    supports_pcp = False
    supports_dense_mha_prefill = False

    def __init__(self, num_heads: int, scale: float, kv_lora_rank: int, qk_rope_head_dim: int, **others: Any) -> None:
        if not qk_rope_head_dim:
            raise ValueError(int4_cache_refusal("MLA without a rotary part"))
        self.num_heads = num_heads
        self.scale = scale
        self.set_row_shape(RowShape(kv_lora_rank, qk_rope_head_dim))
        self._max_step_tokens = get_current_vllm_config().scheduler_config.max_num_batched_tokens

    def reserve_workspace(self) -> None:
        """Shows vLLM's profile of memory what a full step takes: a query, its rotated copy and an output."""
        shape = (3, self._max_step_tokens, self.num_heads, self.row_shape.head_size)
        torch.empty(shape, dtype=torch.float16, device=current_platform.device_type)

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
            self.write_recent(kv_c_normed[:, None], k_pe, kv_cache[:, None])

    def forward_mqa(
        self,
        q: tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: MlaMetadata,
        layer: Any,
    ) -> tuple[torch.Tensor, None]:
        query, query_rope = q
        out = query.new_empty(query.shape)
        packed = kv_c_and_k_pe_cache.view(torch.uint8)[:, None]  # vLLM views any quantized cache as FP8.
        self.pack_and_attend(query, query_rope, packed, attn_metadata.decode, out)
        return out, None


class CapturedMlaBuilder(CapturedBuilder, MlaMetadataBuilder):
    pass


class Int4Backend(AttentionBackend):
    """Each takes the name of a stock backend, because a spawned engine unpickles it before any plugin has run."""

    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]  # The last is for the CPU.
    supported_kv_cache_dtypes: ClassVar = [INT4_CACHE]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(BLOCK_MULTIPLE)]

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        return packed_spec(spec)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)  # A head's codes and scales must be one run of bytes.

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False  # The host's longest query sizes the launch.


class Int4GqaBackend(Int4Backend):
    @staticmethod
    def get_name() -> str:
        return "TRITON_ATTN"

    @staticmethod
    def get_impl_cls() -> type[Int4GqaImpl]:
        return Int4GqaImpl

    @staticmethod
    def get_builder_cls() -> type[CapturedBuilder]:
        return CapturedBuilder


class RecentBackend(Int4GqaBackend):
    """It only builds the metadata that the owner's backend reads."""

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(BLOCK_MULTIPLE // SLOTS_PER_FP16_ROW)]

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        return spec


class Int4MlaBackend(Int4Backend):
    @staticmethod
    def get_name() -> str:
        return "TRITON_MLA"

    @staticmethod
    def get_impl_cls() -> type[Int4MlaImpl]:
        return Int4MlaImpl

    @staticmethod
    def get_builder_cls() -> type[CapturedMlaBuilder]:
        return CapturedMlaBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True
