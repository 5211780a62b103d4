"""The tensors that hold a cache group's blocks on this rank, and where a slot lies in them."""

from typing import Any

import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec, KVQuantMode, SparseCacheRole

from attention_backends.guard.checksums.layout import Layer
from quant_methods.formats import DS_MLA_ROW_BYTES

# DeepSeek-V3.2's indexer keeps a block's FP8 keys together, and then a 32-bit scale for each.
_INDEXER = "DeepseekV32IndexerCache"
_INDEXER_SCALE_BYTES = 4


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


def layers_of(runner: Any, group: int) -> list[Layer]:
    specs = runner.kv_cache_config.kv_cache_groups[group].kv_cache_specs
    modules = runner.compilation_config.static_forward_context
    layers = []
    for name, view in layer_views(runner, group).items():
        if type(modules.get(name)).__name__ == _INDEXER and view.dtype == torch.uint8:
            layers.append(Layer(_keys_and_scales(view)))
        else:
            layers.append(Layer([view], is_by_slot=_is_by_slot(specs[name])))
    return layers


def _is_by_slot(spec: KVCacheSpec) -> bool:
    """Whether the format is known to keep a slot's bytes in that slot's row. Some keep a block's scales apart."""
    if not isinstance(spec, AttentionSpec) or spec.cache_role is SparseCacheRole.INDEXER:
        return False
    is_plain = spec.kv_quant_mode is KVQuantMode.NONE and spec.dtype.is_floating_point
    is_fp8 = spec.kv_quant_mode is KVQuantMode.FP8_PER_TENSOR
    has_rows = spec.num_head_slots is None and spec.state_content_bytes in (None, DS_MLA_ROW_BYTES)
    return (is_plain or is_fp8) and has_rows


def _keys_and_scales(view: torch.Tensor) -> list[torch.Tensor]:
    *_, num_slots, slot_bytes = view.shape
    key_bytes = slot_bytes - _INDEXER_SCALE_BYTES
    keys, scales = view.view(*view.shape[:-2], -1).tensor_split([num_slots * key_bytes], -1)
    return [keys.unflatten(-1, (num_slots, key_bytes)), scales.unflatten(-1, (num_slots, _INDEXER_SCALE_BYTES))]
