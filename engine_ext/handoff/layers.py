"""What a rank's cache holds, layer by layer, in the terms that both pools share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheSpec, SparseCacheRole

from attention_backends.kernels.conversion.reference import FP8, Row
from attention_backends.latent_scales import latent_factor
from engine_ext.guard.groups import guarded_groups
from engine_ext.guard.worker.layers import has_checksums
from quant_methods.formats import DS_MLA_ROW_BYTES, HANDOFF_FORMATS

LAYOUT = "LBHNC"  # Each head of a block is one run of bytes, which a rank of any pool can take or leave.
_DTYPES = {"fp8_e4m3": FP8, "fp8_ds_mla": torch.uint8, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Layer(NamedTuple):
    """One layer's blocks as they travel."""

    dtype: torch.dtype
    size: int  # Of a row.
    row: Row
    heads: range  # This rank's, among all of the layer's.
    all_heads: int
    latent_factor: float = 1.0  # By which an MLA layer's latents are larger than the checkpoint's.

    @property
    def token_bytes(self) -> int:
        return len(self.heads) * self.size * self.dtype.itemsize


def _unsupported(
    what: str, fix: str = 'remove the snug option "role", and use vLLM\'s own NixlConnector'
) -> ValueError:
    return ValueError(f"snug's pools cannot hand over {what}; {fix}.")


def own_format(config: VllmConfig, module: Any) -> str:
    """A backend may have changed what the flag asked for."""
    name = module.kv_cache_dtype
    return str(config.model_config.dtype).removeprefix("torch.") if name == "auto" else HANDOFF_FORMATS.get(name, name)


def _scales(module: Any) -> tuple[float, float]:
    """Those of an FP8 cache. A 16-bit layer does not apply the checkpoint's, but has loaded them."""
    if isinstance(module, MLAAttention):  # Its scale is in its weights.
        return 1.0, 1.0
    names = ("_k_scale", "_v_scale") if module.kv_cache_dtype.startswith("fp8") else ("k_scale", "v_scale")
    key, value = (getattr(module, name, torch.ones(())) for name in names)
    if key.numel() > 1:
        raise _unsupported("a cache with a scale for each head")
    first = float(key) if key > 0 else 1.0
    return first, float(value) if value > 0 else first


def describe_layer(config: VllmConfig, name: str, spec: KVCacheSpec, cache_format: str) -> Layer:
    module = config.compilation_config.static_forward_context[name]
    if not isinstance(spec, AttentionSpec) or not has_checksums(spec):
        raise _unsupported(f"the recurrent or compressed state of {name}")
    if spec.cache_role is SparseCacheRole.INDEXER:  # The same in every pool.
        return Layer(spec.dtype, spec.state_content_size_bytes // spec.dtype.itemsize, Row(0), range(1), 1)
    if not isinstance(module, Attention | MLAAttention) or cache_format not in _DTYPES:
        raise _unsupported(f"the {cache_format} cache of {name}")
    dtype, size = _DTYPES[cache_format], spec.head_size + spec.head_size_v
    has_scales = "fp8_e4m3" in (cache_format, own_format(config, module))
    row = Row(getattr(module, "kv_lora_rank", spec.head_size), *(_scales(module) if has_scales else ()))
    if isinstance(module, MLAAttention) and cache_format != "fp8_ds_mla":
        return Layer(dtype, size, row, range(1), 1, latent_factor(module))
    if cache_format == "fp8_ds_mla":
        if (row.first, size) != (512, 576):
            raise _unsupported(f"{name} as fp8_ds_mla, which is for MLA", 'remove the snug option "decode_cache"')
        return Layer(dtype, DS_MLA_ROW_BYTES, row, range(1), 1, latent_factor(module))
    model = config.speculative_config.draft_model_config if module.is_draft_layer else config.model_config
    ranks = config.parallel_config.tensor_parallel_size
    all_heads = spec.num_heads * ranks if spec.num_heads > 1 else min(model.get_total_num_kv_heads(), ranks)
    first = get_tensor_model_parallel_rank() * all_heads // ranks
    return Layer(dtype, size, row, range(first, first + spec.num_heads), all_heads)


def describe_layers(config: VllmConfig, cache: KVCacheConfig, cache_format: str) -> dict[str, Layer]:
    layers = {
        name: describe_layer(config, name, spec, cache_format)
        for group in cache.kv_cache_groups
        for name, spec in group.kv_cache_specs.items()
    }
    if not len(guarded_groups(config, cache)) == len(cache.transfer_groups) == len(cache.kv_cache_groups):
        raise _unsupported("blocks that this model manages by rules of its own")
    if {group.block_size for group in cache.kv_cache_groups} != {config.cache_config.block_size}:
        raise _unsupported("layers with blocks of different lengths")
    return layers


def format_of(config: VllmConfig) -> str:
    """Of this engine's own cache."""
    modules = config.compilation_config.static_forward_context.values()
    formats = {
        own_format(config, module) for module in modules if hasattr(module, "_k_scale") and module.kv_cache_dtype
    }
    if len(formats) != 1:
        raise _unsupported(f"layers in several formats ({', '.join(sorted(formats))})", "set --kv-cache-dtype")
    return formats.pop()


def typed_views(config: VllmConfig, caches: Mapping[str, torch.Tensor], names: Any) -> dict[str, torch.Tensor]:
    """The cache's own tensors, with the dtypes by which the kernels tell formats apart."""
    views, modules = {}, config.compilation_config.static_forward_context
    for name in names:
        cache = caches[name]
        if config.cache_config.get_resolved_kv_cache_layout().name != LAYOUT or not cache[0].is_contiguous():
            raise _unsupported(f"a cache in another layout than {LAYOUT}", "unset VLLM_KV_CACHE_LAYOUT")
        if (slots := cache.shape[2]) != config.cache_config.block_size:
            raise _unsupported(f"blocks that attention splits into blocks of {slots}", f"use --block-size {slots}")
        is_plain_fp8 = hasattr(modules[name], "_k_scale") and own_format(config, modules[name]) == "fp8_e4m3"
        views[name] = cache.view(FP8) if is_plain_fp8 else cache
    return views


def as_staged(cache: KVCacheConfig, layers: Mapping[str, Layer], blocks: int) -> KVCacheConfig:
    """What NIXL is told of a staging buffer, in place of the cache."""

    def staged(spec: AttentionSpec, layer: Layer) -> AttentionSpec:
        return replace(spec, state_content_bytes=layer.size * layer.dtype.itemsize, page_size_padded=None)

    groups = [
        replace(group, kv_cache_specs={name: staged(spec, layers[name]) for name, spec in group.kv_cache_specs.items()})
        for group in cache.kv_cache_groups
    ]
    return replace(cache, num_blocks=blocks, kv_cache_groups=groups)
