"""The tensors that hold a cache group's blocks on this rank."""

from typing import Any

import torch
from vllm.v1.kv_cache_interface import KVCacheSpec


def has_checksums(spec: KVCacheSpec) -> bool:
    """A layer that pools several tokens into one entry finds its own slots, so the guard cannot tell when it writes."""
    return spec.uses_slot_mapping and spec.has_layer_views and spec.tokens_per_state == 1


def layer_views(runner: Any, group: int) -> dict[str, torch.Tensor]:
    """Those that checksums cover, each as [blocks, kernel blocks, heads, slots, content].

    A drafter's are left out. It writes by slots of its own, and changed bytes there cost speed but never a token.
    """
    cache, modules = runner.kv_cache_config, runner.compilation_config.static_forward_context
    names = [name for tensor in cache.kv_cache_tensors for name in tensor.layers]
    views = dict(zip(names, runner.kv_caches, strict=False))  # Layers that share another's cache come last.
    return {
        name: views[name].unflatten(0, (-1, cache.kv_cache_groups[group].block_size // views[name].shape[2]))
        for name, spec in cache.kv_cache_groups[group].kv_cache_specs.items()
        if name in views and has_checksums(spec) and not getattr(modules.get(name), "is_draft_layer", False)
    }
