"""The metadata of snug's MLA backends that read the cache in prefill too, with the key projection in the query."""

from typing import NamedTuple

from vllm.v1.attention.backend import CommonAttentionMetadata

from attention_backends.gqa import GqaMetadata, GqaMetadataBuilder


class MlaMetadata(NamedTuple):
    """One step's batch. vLLM's MLA layer reads these fields: to it, every token is decode."""

    decode: GqaMetadata
    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int = 0
    prefill: None = None


class MlaMetadataBuilder(GqaMetadataBuilder):
    def build(  # type: ignore[override]
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> MlaMetadata:
        return MlaMetadata(
            decode=super().build(common_prefix_len, common_attn_metadata),
            num_actual_tokens=common_attn_metadata.num_actual_tokens,
            num_decode_tokens=common_attn_metadata.num_actual_tokens,
            num_decodes=common_attn_metadata.num_reqs,
        )
