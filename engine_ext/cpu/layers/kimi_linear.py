"""Puts snug's CPU kernels under Kimi Linear, whose attention layers call CUDA kernels themselves."""

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.models.kimi_k3.nvidia import mla, model

from engine_ext.cpu.layers.kda import OnCpuKda


class CpuKimiKda(OnCpuKda, KimiGatedDeltaNetAttention):
    def _forward(
        self,
        mixed_qkv: torch.Tensor,
        g1: torch.Tensor,
        g2: torch.Tensor,
        beta: torch.Tensor,
        core_attn_out: torch.Tensor,
    ) -> None:
        self.attend(mixed_qkv, g1[0], beta[0], self.gate_lower_bound, core_attn_out[0])
        core_attn_out.copy_(self.o_norm(core_attn_out, g2))


class CpuKimiMla(mla.MultiHeadLatentAttention):
    def _attention(
        self,
        positions: torch.Tensor,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        attn_out: torch.Tensor,
        layer_name: str | None = None,
    ) -> None:
        """The model has no rotary embedding. Only some releases of vLLM pass the layer's name."""
        self._attend(q, kv_c_normed, k_pe, attn_out, self.layer_name)

    @maybe_transfer_kv_layer
    def _attend(
        self, q: torch.Tensor, kv_c_normed: torch.Tensor, k_pe: torch.Tensor, attn_out: torch.Tensor, layer_name: str
    ) -> None:
        metadata = (get_forward_context().attn_metadata or {}).get(layer_name)
        if metadata is None:
            attn_out.zero_()
            return
        cache = self.kv_cache
        self.impl.do_kv_cache_update(
            kv_c_normed, k_pe, cache, metadata.decode.slot_mapping, self.kv_cache_dtype, self._k_scale
        )
        query, query_rope = q.split([self.qk_nope_head_dim, self.qk_rope_head_dim], -1)
        query_latent = torch.einsum("thq,hql->thl", query, self.W_UK_T)
        latent, _ = self.impl.forward_mqa((query_latent, query_rope), cache, metadata, self)
        self._v_up_proj(latent, attn_out)


def install() -> None:
    """It must run before the model is built, and once."""
    PluggableLayer.register_oot(CpuKimiKda, name="KimiGatedDeltaNetAttention")
    model.MultiHeadLatentAttention = CpuKimiMla
    del model.KimiLinearForCausalLM.get_model_state_cls  # That state is for a decode path of CUDA's.
