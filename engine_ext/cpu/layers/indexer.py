"""Puts snug's CPU kernel under the indexer of DeepSeek-V3.2 and GLM-5."""

from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.model_executor.models import deepseek_v2, utils
from vllm.sequence import IntermediateTensors

from attention_backends.kernels.indexer import cpu
from engine_ext.cpu.layers.mla import CpuSparseMlaBackend


def _run_indexer(
    layer: SparseAttnIndexer, hidden_states: torch.Tensor, q_quant: torch.Tensor, k: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Caches the new keys, and chooses the positions that each token attends to."""
    metadata_by_layer = get_forward_context().attn_metadata
    if metadata_by_layer:  # There is none while vLLM profiles memory.
        metadata = metadata_by_layer[layer.k_cache.prefix]
        cache = layer.k_cache.kv_cache
        cpu.write(cache, k, metadata.decode.slot_mapping)
        cpu.choose(q_quant, weights, cache, metadata.decode.batch, layer.topk_indices_buffer)
    return layer.topk_indices_buffer


def keep_query_unrounded(query: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Stands in for the rounding of the indexer's query to FP8, and returns scales of 1."""
    return query, torch.ones(len(query))


class ChoiceSharingModel(deepseek_v2.DeepseekV2Model):
    """Sends the indexer's choice on to the pipeline's next stage, as vLLM does only on a GPU.

    A GLM layer may reuse the choice of an earlier layer, which may lie in the stage before.
    """

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.choice_buffers = {}
        if self.is_v32:
            chosen = self.layers[self.start_layer].self_attn.mla_attn.mla_attn.impl.topk_indices_buffer
            self.choice_buffers = utils.pp_topk_buffers(self.config, chosen, range(self.config.num_hidden_layers))
        self.make_empty_intermediate_tensors = utils.make_empty_intermediate_tensors_factory(
            ["hidden_states", "residual"], self.hidden_size, self.choice_buffers
        )

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: IntermediateTensors | None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> Any:
        if intermediate_tensors is not None:
            utils.copy_pp_buffers(intermediate_tensors, self.choice_buffers)
        output = super().forward(input_ids, positions, intermediate_tensors, inputs_embeds)
        if isinstance(output, IntermediateTensors):
            for name, buffer in self.choice_buffers.items():
                output.tensors[name] = buffer[: len(positions)].clone()
        return output


def install() -> None:
    """Replaces the parts of vLLM's model that need a GPU. It must run before the model is built."""
    deepseek_v2.GlmMoeDsaForCausalLM.model_cls = ChoiceSharingModel
    SparseAttnIndexer.forward_cpu = _run_indexer
    deepseek_v2.per_token_group_quant_fp8 = keep_query_unrounded
    deepseek_v2.DeepseekV32IndexerCache.get_attn_backend = lambda cache: CpuSparseMlaBackend
