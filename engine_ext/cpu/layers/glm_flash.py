"""Puts snug's CPU kernels under GLM-5.3-Flash: its KDA layers, its pooled indexer and its hyper-connections."""

from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers import mhc
from vllm.models.glm5next.common import attention, kda, model
from vllm.models.glm5next.sparse_indexer import SparseAttnIndexerKpool
from vllm.v1.kv_cache_layout import KVCacheLayout

from attention_backends.kernels.indexer import pooled
from engine_ext.cpu.kernels.norm.cpu import rms_norm
from engine_ext.cpu.layers.indexer import keep_query_unrounded
from engine_ext.cpu.layers.kda import OnCpuKda
from engine_ext.cpu.layers.mla import CpuSparseMlaBackend


class CpuGlmKda(OnCpuKda, kda.Glm5NextLinearAttention):
    def _forward(
        self,
        qkv_proj_states: torch.Tensor,
        g1: torch.Tensor,
        beta: torch.Tensor,
        core_attn_out: torch.Tensor,
        g2: torch.Tensor,
    ) -> None:
        self.attend(qkv_proj_states, g1[0], beta[0], self.kda_lower_bound, core_attn_out[0])


class CpuGlmMla(attention.Glm5NextMLAAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.mla_attn.fuse_qkv_rmsnorm = False  # The fused norm is a Triton kernel.


class CpuRingBackend(CpuSparseMlaBackend):
    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """Only with the blocks outermost can vLLM mix pages of several sizes."""
        return (KVCacheLayout.BLHNC,)


class CpuPooledIndexer(SparseAttnIndexerKpool):
    def forward_native(
        self,
        hidden_states: torch.Tensor,
        query: torch.Tensor,
        keys: torch.Tensor,
        weights: torch.Tensor,
        *,
        gate_score: torch.Tensor,
        compress_ape: torch.Tensor,
        index_kpool: int,
        positions: torch.Tensor,
    ) -> torch.Tensor:
        metadata = get_forward_context().attn_metadata
        if metadata:  # There is none while vLLM profiles memory.
            batch = metadata[self.k_cache.prefix].decode.batch
            ring_ids = metadata[self.tail_cache.prefix].decode.batch.block_table[:, 0]
            cache = self.k_cache.kv_cache
            pooled.write(cache, self.tail_cache.kv_cache, ring_ids, keys, gate_score, compress_ape, batch)
            pooled.choose(query, weights, cache, batch, index_kpool, self.topk_tokens, self.topk_indices_buffer)
        return self.topk_indices_buffer


class CpuHyperPre(mhc.MHCPreOp):
    def forward_cpu(self, *, norm_weight: torch.Tensor, norm_eps: float, **others: Any) -> tuple[torch.Tensor, ...]:
        """vLLM's plain torch version leaves out the norm that its kernels end with."""
        *mixes, layer_input = self.forward_native(**others)
        return *mixes, rms_norm(layer_input, norm_weight, norm_eps)


class CpuHyperPostAndPre(mhc.MHCFusedPostPreOp):
    forward_cpu = CpuHyperPre.forward_cpu


class CpuHyperPost(mhc.MHCPostOp):
    forward_cpu = mhc.MHCPostOp.forward_native


def install() -> None:
    """It must run before the model is built, and once."""
    model.Glm5NextLinearAttention = CpuGlmKda
    model.Glm5NextMLAAttention = CpuGlmMla
    for operation in (CpuPooledIndexer, CpuHyperPre, CpuHyperPostAndPre, CpuHyperPost):
        CustomOp.register_oot(operation, name=operation.__bases__[0].__name__)
    attention.fwht128_quant_fp8 = keep_query_unrounded
    attention.Glm5NextIndexerCache.get_attn_backend = lambda cache: CpuSparseMlaBackend
    attention.Glm5NextTailCache.get_attn_backend = lambda cache: CpuRingBackend
    for model_class in (model.Glm5NextForCausalLM, model.Glm5NextForConditionalGeneration):
        del model_class.get_model_state_cls  # That state is for a decode path of CUDA's.
