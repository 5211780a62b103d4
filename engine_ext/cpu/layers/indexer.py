"""Puts snug's CPU kernel under the indexer of DeepSeek-V3.2 and GLM-5."""

from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.model_executor.models import deepseek_v2, utils
from vllm.sequence import IntermediateTensors

from attention_backends.kernels.indexer import cpu
from engine_ext.cpu.layers.mla import CpuSparseMlaBackend


def _index(
    layer: SparseAttnIndexer, hidden_states: torch.Tensor, q_quant: torch.Tensor, k: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    if metadata := get_forward_context().attn_metadata:
        own, cache = metadata[layer.k_cache.prefix], layer.k_cache.kv_cache
        cpu.write(cache, k, own.slot_mapping)
        cpu.choose(q_quant, weights, cache, own.decode, layer.topk_indices_buffer)
    return layer.topk_indices_buffer


def _unrounded(query: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return query, torch.ones(len(query))


class SharingModel(deepseek_v2.DeepseekV2Model):
    """A GLM layer may reuse the choice of an indexer in the pipeline's previous stage. vLLM sends it only on a GPU."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.shared = {}
        if self.is_v32:
            chosen = self.layers[self.start_layer].self_attn.mla_attn.mla_attn.impl.topk_indices_buffer
            self.shared = utils.pp_topk_buffers(self.config, chosen, range(self.config.num_hidden_layers))
        self.make_empty_intermediate_tensors = utils.make_empty_intermediate_tensors_factory(
            ["hidden_states", "residual"], self.hidden_size, self.shared
        )

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: IntermediateTensors | None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> Any:
        if intermediate_tensors is not None:
            utils.copy_pp_buffers(intermediate_tensors, self.shared)
        output = super().forward(input_ids, positions, intermediate_tensors, inputs_embeds)
        if isinstance(output, IntermediateTensors):
            output.tensors |= {name: buffer[: len(positions)].clone() for name, buffer in self.shared.items()}
        return output


def install() -> None:
    deepseek_v2.GlmMoeDsaForCausalLM.model_cls = SharingModel
    SparseAttnIndexer.forward_cpu = _index
    deepseek_v2.per_token_group_quant_fp8 = _unrounded
    deepseek_v2.DeepseekV32IndexerCache.get_attn_backend = lambda cache: CpuSparseMlaBackend
