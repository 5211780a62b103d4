"""The tensors that hold a cache group's blocks on this rank, and where a slot lies in them."""

from typing import Any

import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec, KVQuantMode, SparseCacheRole

from attention_backends.guard.checksums.layout import Layer
from attention_backends.int4.specs import is_packed
from attention_backends.kernels.int4.layout import SCALE_BYTES
from quant_methods.formats import DS_MLA_ROW_BYTES

# These keep a block's FP8 values together, and then the scales of each entry. The bytes of an entry's scales:
_INDEXER_SCALE_BYTES = 4
_V4_SCALE_BYTES = 8
_INDEXERS = ("DeepseekV32IndexerCache", "DeepseekV4IndexerCache", "Glm5NextIndexerCache")
_INDEXER_ENTRY_BYTES = 132  # An MXFP4 indexer has another size.
_V4_ENTRY_BYTES = 584


def has_checksums(spec: KVCacheSpec, is_sharded: bool = False) -> bool:
    """Under context parallelism, a compressed entry need not lie on the rank that has the slot that completes it."""
    is_compressed = isinstance(spec.tokens_per_state, int) and spec.tokens_per_state > 1
    has_entries = spec.tokens_per_state == 1 or (is_compressed and not is_sharded)
    return spec.uses_slot_mapping and spec.has_layer_views and has_entries


def layer_views(runner: Any, group: int, is_sharded: bool = False) -> dict[str, torch.Tensor]:
    """Those that checksums cover, by layer name, each as [blocks, kernel blocks, heads, entries, content].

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
        if name in caches and has_checksums(spec, is_sharded) and not is_drafters:
            kernel_block_size = caches[name].shape[2] * spec.tokens_per_state  # A kernel may split a block.
            views[name] = caches[name].unflatten(0, (-1, cache_group.block_size // kernel_block_size))
    return views


def layers_of(runner: Any, group: int, is_sharded: bool = False) -> list[Layer]:
    specs = runner.kv_cache_config.kv_cache_groups[group].kv_cache_specs
    modules = runner.compilation_config.static_forward_context
    layers = []
    for name, view in layer_views(runner, group, is_sharded).items():
        spec = specs[name]
        if scale_bytes := _scale_bytes_kept_apart(modules.get(name), spec, view):
            layers.append(Layer(_values_and_scales(view, scale_bytes), slots_per_entry=spec.tokens_per_state))
        else:
            layers.append(Layer([view], _is_by_slot(spec), spec.tokens_per_state))
    return layers


def _scale_bytes_kept_apart(module: Any, spec: KVCacheSpec, view: torch.Tensor) -> int:
    """0 unless it is one of the formats that are known to."""
    if is_packed(spec):
        return SCALE_BYTES
    entry_bytes = view.shape[-1] if view.dtype == torch.uint8 else None
    if type(module).__name__ in _INDEXERS and entry_bytes == _INDEXER_ENTRY_BYTES:
        return _INDEXER_SCALE_BYTES
    is_deepseek_v4 = type(module).__name__.startswith("DeepseekV4")
    return _V4_SCALE_BYTES if is_deepseek_v4 and entry_bytes == _V4_ENTRY_BYTES else 0


def _is_by_slot(spec: KVCacheSpec) -> bool:
    """Whether the format is known to keep a slot's bytes in that slot's row. Some keep a block's scales apart."""
    if not isinstance(spec, AttentionSpec) or spec.cache_role is SparseCacheRole.INDEXER:
        return False
    is_plain = spec.kv_quant_mode is KVQuantMode.NONE and spec.dtype.is_floating_point
    is_fp8 = spec.kv_quant_mode is KVQuantMode.FP8_PER_TENSOR
    has_rows = spec.num_head_slots is None and spec.state_content_bytes in (None, DS_MLA_ROW_BYTES)
    return (is_plain or is_fp8) and has_rows


def _values_and_scales(view: torch.Tensor, scale_bytes: int) -> list[torch.Tensor]:
    *_, num_entries, entry_bytes = view.shape
    value_bytes = entry_bytes - scale_bytes
    values, scales = view.view(*view.shape[:-2], -1).tensor_split([num_entries * value_bytes], -1)
    return [values.unflatten(-1, (num_entries, value_bytes)), scales.unflatten(-1, (num_entries, scale_bytes))]
