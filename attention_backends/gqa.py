"""What snug's grouped-query backends share."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

from attention_backends.kernels.batch import Batch


@dataclass
class GqaMetadata:
    """One step's batch. It is not a tuple, because vLLM's chunked local attention adds an attribute."""

    batch: Batch
    slot_mapping: torch.Tensor
    max_query_len: int
    causal: bool


class GqaMetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """vLLM's constructor does all that is needed, but is marked abstract."""
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> GqaMetadata:
        common = common_attn_metadata
        batch = Batch(common.query_start_loc, common.seq_lens, common.block_table_tensor)
        return GqaMetadata(batch, common.slot_mapping, common.max_query_len, common.causal is True)


class CapturedBuilder(GqaMetadataBuilder):
    """For a backend whose kernels a CUDA graph may capture."""

    # A graph fixes the longest query. The kernel reads every other length from the runner's own buffers.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """The metadata holds the runner's buffers themselves, so there is nothing to update."""


class GqaImpl(AttentionImpl):
    """Refuses what the kernels lack. A subclass gives `refusal` and `attend`."""

    refusal: str  # The error message, with a {} for the feature that is lacking.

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
        sinks: torch.Tensor | None = None,
        **extras: Any,
    ) -> None:
        for feature, value in {"ALiBi": alibi_slopes, **extras}.items():
            if value is not None:
                raise ValueError(self.refusal.format(feature))
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.window = sliding_window or 0
        self.logits_soft_cap = float(logits_soft_cap or 0)
        self.sinks = sinks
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
        if output.shape[-1] != self.head_size:
            raise ValueError(self.refusal.format("keys and values of different sizes"))
        if attn_metadata is None:  # vLLM is profiling memory, and there is no cache yet.
            return output.zero_()
        if not attn_metadata.causal:
            raise ValueError(self.refusal.format("attention that is not causal"))
        self.attend(layer, query, key, value, kv_cache, attn_metadata, output)
        return output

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
        """Fills `output` with causal attention over the cache."""
        raise NotImplementedError


class GqaBackend(AttentionBackend):
    """A subclass takes the name of a stock backend, because a spawned engine unpickles it before any plugin has run."""

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True
