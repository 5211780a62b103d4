"""The tensors that hold a cache group's blocks on this rank."""

from typing import Any

import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.kv_cache_interface import KVCacheSpec


def has_checksums(spec: KVCacheSpec) -> bool:
    """A layer that merges several tokens into one entry finds its own slots, so the guard cannot see it write."""
    return spec.uses_slot_mapping and spec.has_layer_views and spec.tokens_per_state == 1


def layer_views(runner: Any, group: int) -> dict[str, torch.Tensor]:
    """Those that checksums cover, by layer name, each as [blocks, kernel blocks, heads, slots, content].

    A drafter's are left out. It writes by slots of its own, and changed bytes there cost speed but never a token.
    """
    cache_group = runner.kv_cache_config.kv_cache_groups[group]
    modules = runner.compilation_config.static_forward_context
    names = [name for tensor in runner.kv_cache_config.kv_cache_tensors for name in tensor.layers]
    caches = dict(zip(names, runner.kv_caches, strict=False))  # Layers that share another's cache come last.

    views = {}
    for name, spec in cache_group.kv_cache_specs.items():
        module = modules.get(name)
        is_drafters = isinstance(module, AttentionLayerBase) and module.is_draft_layer
        if name in caches and has_checksums(spec) and not is_drafters:
            kernel_block_size = caches[name].shape[2]  # An attention kernel may split a block into smaller ones.
            views[name] = caches[name].unflatten(0, (-1, cache_group.block_size // kernel_block_size))
    return views
