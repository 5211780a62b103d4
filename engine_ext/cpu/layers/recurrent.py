"""What the CPU's Mamba 2, gated delta and KDA layers share: their backend, and their two states."""

from typing import Any

import torch
from torch.nn import functional
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backend import AttentionBackend, CommonAttentionMetadata
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor

from attention_backends.gqa import GqaMetadataBuilder
from engine_ext.cpu.kernels.recurrence import cpu
from engine_ext.cpu.kernels.recurrence.sequences import Sequences
from quant_methods.kernels.simd.vectors import LANES

_L2_EPSILON = 1e-6  # As in flash-linear-attention, with which these models were trained.


class SequencesBuilder(GqaMetadataBuilder):
    def build(  # type: ignore[override]
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Sequences:
        common = common_attn_metadata
        has_caching = self.vllm_config.cache_config.enable_prefix_caching
        table = mamba_get_block_table_tensor(
            common.block_table_tensor, common.seq_lens, self.kv_cache_spec, has_caching, 0
        )
        has_state = common.seq_lens > common.query_start_loc.diff()
        return Sequences(common.query_start_loc, table[:, 0].long(), has_state)


class CpuRecurrentBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CPU_RECURRENT"

    @staticmethod
    def get_builder_cls() -> type[SequencesBuilder]:
        return SequencesBuilder

    @classmethod
    def is_ssm(cls) -> bool:
        return True


class OnCpuRecurrence(MambaBase):
    """A mixin over one of vLLM's layers. Its cache is the convolution's state, and then the recurrence's."""

    prefix: str
    conv1d: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _, (_, _, key_size), *others = self.get_state_shape()
        if key_size % LANES or others:
            raise ValueError(
                f"snug's CPU kernel runs only plain recurrent states whose size {LANES} divides, and {self.prefix} has "
                "another; serve this model on a GPU."
            )

    def get_attn_backend(self) -> type[AttentionBackend]:
        return CpuRecurrentBackend

    def get_cache_checkpoint_alignment(self) -> None:
        """The kernel keeps no state from the middle of a step, so vLLM ends a step where it wants one."""

    def sequences(self) -> Sequences | None:
        """None while vLLM profiles memory, and in a pass that has no cache."""
        sequences = (get_forward_context().attn_metadata or {}).get(self.prefix)
        if sequences is None:
            return None
        # A wild id is for the guard to report, so it must not crash the worker.
        is_in_the_cache = (sequences.block_ids >= 0) & (sequences.block_ids < len(self.kv_cache[0]))
        return sequences._replace(block_ids=sequences.block_ids * is_in_the_cache)

    def convolve(self, x: torch.Tensor, sequences: Sequences) -> torch.Tensor:
        """With its bias and its SiLU, in float32."""
        states = self.kv_cache[0].transpose(1, 2) if is_conv_state_dim_first() else self.kv_cache[0]
        out = cpu.convolve(x, self.conv1d.weight.flatten(1).float(), states, sequences)
        if self.conv1d.bias is not None:
            out += self.conv1d.bias
        return functional.silu(out, inplace=True)

    def apply_delta_rule(
        self, qkv: torch.Tensor, log_decay: torch.Tensor, strength: torch.Tensor, sequences: Sequences
    ) -> torch.Tensor:
        """`qkv` has not been through the convolution yet. `log_decay` is [tokens, heads, key size or 1]."""
        states = self.kv_cache[1]
        _, num_heads, value_size, key_size = states.shape
        qk, value = self.convolve(qkv, sequences).tensor_split([-num_heads * value_size], -1)
        qk = qk.unflatten(1, (-1, key_size))
        query, key = (qk * (qk.square().sum(-1, keepdim=True) + _L2_EPSILON).rsqrt()).chunk(2, 1)
        value = value.unflatten(1, (num_heads, value_size))
        query = query * key_size**-0.5
        return cpu.scan(query, key, value, log_decay.exp(), strength, states, sequences, has_delta_rule=True)
