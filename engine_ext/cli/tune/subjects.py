"""The shapes of one rank's layers at which snug has a Triton kernel."""

import math
from typing import Any, Literal, NamedTuple

import torch
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts

from attention_backends.kernels.gqa.cuda import HEAD_SIZES
from attention_backends.kernels.int4 import cuda as int4
from attention_backends.kernels.int4.layout import RowShape
from attention_backends.latent_scales import is_mla
from engine_ext.loading.kernels_in_use import backend_name
from engine_ext.loading.self_check.attention import one_of_each_kind
from engine_ext.tuning.cases.attention import AttentionShape
from engine_ext.tuning.cases.experts import ExpertShape
from engine_ext.tuning.cases.int4 import Int4Shape
from quant_methods.experts.activation import activation_of
from quant_methods.experts.int4 import int4_kernel_name, own_method
from quant_methods.experts.triton_kernel import obstacle_to_triton
from quant_methods.formats import FP8_CACHES


class Subject(NamedTuple):
    option: Literal["expert_kernels", "attention_kernels"]
    shape: Any
    rival: str | None  # vLLM's kernel for the layer. The 4-bit cache has none.


class _NoKernel(Exception):
    """The message says why snug has none for the layer."""


def find_subjects(model: torch.nn.Module, has_int4_cache: bool) -> tuple[list[Subject], list[str]]:
    """The subjects, and a clause for each kind of layer that is none."""
    subjects = {}
    untuned = []
    for layer in [*one_of_each_kind(model), None]:
        try:
            subject = _experts(model) if layer is None else _attention(layer, has_int4_cache)
        except _NoKernel as reason:
            untuned.append(f"{'the experts' if layer is None else 'attention'}, because {reason}")
        else:
            subjects[subject.shape.name] = subject
    return list(subjects.values()), list(dict.fromkeys(untuned))


def _experts(model: torch.nn.Module) -> Subject:
    layers = [layer for layer in model.modules() if isinstance(layer, RoutedExperts) and int4_kernel_name(layer)]
    if not layers:
        raise _NoKernel("none of those in the layers that were timed is INT4")
    layer = layers[0]
    moe = layer.moe_config
    if obstacle := obstacle_to_triton(moe):
        raise _NoKernel(obstacle)
    shape = ExpertShape(
        hidden=moe.hidden_dim,
        intermediate=moe.intermediate_size_per_partition,
        experts=moe.num_local_experts,
        topk=math.ceil(moe.experts_per_token / moe.ep_size),  # Those of a token's experts that are on this rank.
        group_size=own_method(layer).group_size,
        activation=activation_of(moe),
        has_biases=moe.has_bias,
    )
    return Subject("expert_kernels", shape, int4_kernel_name(layer))


def _attention(layer: Any, has_int4_cache: bool) -> Subject:
    if is_mla(layer):
        if type(layer) is not MLAAttention or layer.impl.is_sparse:
            raise _NoKernel("snug's kernel does not serve sparse MLA, or a model's own")
        row = RowShape(layer.kv_lora_rank, layer.qk_rope_head_dim)
        is_served = row == int4.MLA_SHAPE
    else:
        row = RowShape(layer.head_size)
        is_served = int4.supports(row) if has_int4_cache else layer.head_size in HEAD_SIZES
    if not is_served:
        raise _NoKernel(f"snug has no kernel for heads of size {layer.head_size}")
    if has_int4_cache:
        return Subject("attention_kernels", Int4Shape(layer.num_heads, layer.num_kv_heads, row), None)
    if layer.kv_cache_dtype not in FP8_CACHES:
        raise _NoKernel(f"snug's kernel reads only an FP8 e4m3 cache, and this one is {layer.kv_cache_dtype}")
    shape = AttentionShape(layer.num_heads, layer.num_kv_heads, row.head_size)
    return Subject("attention_kernels", shape, backend_name(layer))
