"""Describes each layer's blocks as they travel between pools, and refuses the caches that cannot.

A cache format is one of the names in `HANDOFF_FORMATS`. Blocks travel in the decode pool's.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.attention import Attention
from vllm.utils.math_utils import cdiv
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheSpec, MambaSpec, SparseCacheRole

from attention_backends.int4.specs import RECENT_SUFFIX, is_recent_group, row_shape_of
from attention_backends.kernels.conversion.rows import DS_MLA, FP8, RowParts
from attention_backends.kernels.int4.layout import SLOTS_PER_FP16_ROW
from attention_backends.latent_scales import is_mla, latent_factor
from engine_ext.guard.groups import guarded_groups
from quant_methods.formats import DS_MLA_ROW_BYTES, HANDOFF_FORMATS, INT4_CACHE

LAYOUT = "LBHNC"  # In this layout each head of a block is one run of bytes, so a rank can read just its own heads.

_DTYPES = {"fp8_e4m3": FP8, "fp8_ds_mla": DS_MLA, "bfloat16": torch.bfloat16, "float16": torch.float16}
_DS_MLA_LATENT_SIZE = 512
_DS_MLA_ROW_SIZE = 576  # In values: the latent and the rotary part.
_ONE_SHARED_HEAD = range(1)  # Every rank holds the whole of an MLA layer's cache, or of an indexer's.
_USE_STOCK_CONNECTOR = 'remove the snug option "role", and use vLLM\'s own NixlConnector'


class TransferLayer(NamedTuple):
    """One layer on one rank. Its blocks travel as [heads, slots, row_size] elements of `dtype`.

    A recurrent layer's block is one slot of bytes, which is the state. Its one head is this rank's share of that.
    """

    dtype: torch.dtype
    row_size: int
    parts: RowParts
    heads: range = _ONE_SHARED_HEAD  # This rank's KV heads, among all of the layer's.
    total_num_heads: int = 1
    latent_factor: float = 1.0  # By which an MLA layer's latents are larger than the checkpoint's.
    state_form: str = ""  # The shapes and dtypes of a recurrent layer's state. It is empty for attention.
    block_divisor: int = 1  # The 4-bit cache's recent blocks are shorter than the others.

    @property
    def row_bytes(self) -> int:
        return self.row_size * self.dtype.itemsize

    def block_shape(self, block_size: int) -> tuple[int, int, int]:
        return len(self.heads), 1 if self.state_form else block_size // self.block_divisor, self.row_size

    def block_bytes(self, block_size: int) -> int:
        return math.prod(self.block_shape(block_size)) * self.dtype.itemsize


def _unsupported(what: str, fix: str = _USE_STOCK_CONNECTOR) -> ValueError:
    return ValueError(f"snug's pools cannot hand over {what}; {fix}.")


def _format_name(config: VllmConfig, cache_dtype: str) -> str:
    if cache_dtype == "auto":
        return str(config.model_config.dtype).removeprefix("torch.")
    return HANDOFF_FORMATS.get(cache_dtype, cache_dtype)


def _module_format(config: VllmConfig, module: Any) -> str | None:
    """That of an attention layer's own cache, which a backend may have changed from the flag's. Else None."""
    if not (isinstance(module, Attention) or is_mla(module)):
        return None
    return _format_name(config, module.kv_cache_dtype)


def own_cache_format(config: VllmConfig) -> str:
    """The one format that all of this engine's attention layers have."""
    formats = set()
    for module in config.compilation_config.static_forward_context.values():
        if cache_format := _module_format(config, module):
            formats.add(cache_format)
    if len(formats) > 1:
        raise _unsupported(f"layers in several formats ({', '.join(sorted(formats))})", "set --kv-cache-dtype")
    if not formats:  # The model has layers of other kinds, which `describe_layer` refuses by name.
        return _format_name(config, config.cache_config.cache_dtype)
    return formats.pop()


def state_groups(kv_cache_config: KVCacheConfig) -> set[int]:
    """The ids of the cache groups of recurrent layers. Each hands over one block, which counts as the prompt's last."""
    return {index for index, group in enumerate(kv_cache_config.kv_cache_groups) if group.manager_cls is MambaManager}


def block_size_of(kv_cache_config: KVCacheConfig) -> int:
    """That of --block-size. vLLM overwrites its own record of it with the size of the shortest blocks."""
    return max(group.block_size for group in kv_cache_config.kv_cache_groups if group.manager_cls is not MambaManager)


def count_prompt_blocks(kv_cache_config: KVCacheConfig, num_tokens: int) -> list[int]:
    """How many blocks a prompt has in each cache group, those before a window included."""
    groups = kv_cache_config.kv_cache_groups
    block_size = block_size_of(kv_cache_config)
    return [cdiv(num_tokens, group.block_size if is_recent_group(group) else block_size) for group in groups]


def describe_layers(config: VllmConfig, kv_cache_config: KVCacheConfig, cache_format: str) -> dict[str, TransferLayer]:
    """This rank's layers, as they travel in `cache_format`."""
    groups = kv_cache_config.kv_cache_groups
    layers = {}
    for group in groups:
        for name, spec in group.kv_cache_specs.items():
            layers[name] = describe_layer(config, name, spec, cache_format)

    geometries = guarded_groups(config, kv_cache_config)
    paged = [groups[group] for group, geometry in geometries.items() if not geometry.is_recurrent]
    are_all_guarded = len(paged) + len(state_groups(kv_cache_config)) == len(groups)
    are_all_transferred = len(kv_cache_config.transfer_groups) == len(groups)
    if not (are_all_guarded and are_all_transferred):
        raise _unsupported("blocks that this model manages by rules of its own")
    if not paged:
        raise _unsupported("a model that has no attention")
    if cache_format != INT4_CACHE and {group.block_size for group in paged} != {config.cache_config.block_size}:
        raise _unsupported("layers with blocks of different lengths")
    return layers


def describe_layer(config: VllmConfig, name: str, spec: KVCacheSpec, cache_format: str) -> TransferLayer:
    module = config.compilation_config.static_forward_context[name.removesuffix(RECENT_SUFFIX)]
    if isinstance(spec, MambaSpec):
        return _describe_state(config, spec)
    if not isinstance(spec, AttentionSpec) or not spec.uses_slot_mapping or spec.tokens_per_state != 1:
        raise _unsupported(f"the compressed state of {name}")
    if spec.cache_role is SparseCacheRole.INDEXER:  # It has the same format in every pool, so its bytes are copied.
        row_size = spec.state_content_size_bytes // spec.dtype.itemsize
        return TransferLayer(spec.dtype, row_size, RowParts(first_size=0))
    if _module_format(config, module) is None or cache_format not in (*_DTYPES, INT4_CACHE):
        raise _unsupported(f"the {cache_format} cache of {name}")
    if cache_format == INT4_CACHE:
        return _on_this_rank(config, module, spec, _describe_int4(name, spec))

    dtype = _DTYPES[cache_format]
    row_size = spec.head_size + spec.head_size_v
    parts = _row_parts(config, module, spec, cache_format)
    if cache_format == "fp8_ds_mla":
        if parts.first_size != _DS_MLA_LATENT_SIZE or row_size != _DS_MLA_ROW_SIZE:
            raise _unsupported(f"{name} as fp8_ds_mla, which is for MLA", 'remove the snug option "decode_cache"')
        row_size = DS_MLA_ROW_BYTES
    return _on_this_rank(config, module, spec, TransferLayer(dtype, row_size, parts))


def _describe_int4(name: str, spec: AttentionSpec) -> TransferLayer:
    shape = row_shape_of(spec)
    if name.endswith(RECENT_SUFFIX):
        return TransferLayer(torch.float16, shape.size, RowParts(shape.head_size), block_divisor=SLOTS_PER_FP16_ROW)
    return TransferLayer(torch.uint8, shape.slot_bytes, RowParts(shape.head_size))


def _on_this_rank(config: VllmConfig, module: Any, spec: AttentionSpec, layer: TransferLayer) -> TransferLayer:
    """With its heads, or with its latent's factor."""
    if is_mla(module):
        return layer._replace(latent_factor=latent_factor(module))
    total_num_heads = _total_num_heads(config, module, spec)
    first_head = get_tensor_model_parallel_rank() * total_num_heads // config.parallel_config.tensor_parallel_size
    return layer._replace(heads=range(first_head, first_head + spec.num_heads), total_num_heads=total_num_heads)


def _describe_state(config: VllmConfig, spec: MambaSpec) -> TransferLayer:
    """It has the same format in every pool, so its bytes are copied."""
    rank = get_tensor_model_parallel_rank()
    tp_size = config.parallel_config.tensor_parallel_size
    num_bytes = replace(spec, page_size_padded=None).page_size_bytes
    form = f"{spec.shapes} {spec.dtypes} on {tp_size}"
    return TransferLayer(
        torch.uint8, num_bytes, RowParts(first_size=0), range(rank, rank + 1), tp_size, state_form=form
    )


def _row_parts(config: VllmConfig, module: Any, spec: AttentionSpec, cache_format: str) -> RowParts:
    if is_mla(module):  # Its cache scale has been folded into its weights.
        return RowParts(module.kv_lora_rank)
    if "fp8_e4m3" not in (cache_format, _module_format(config, module)):
        return RowParts(spec.head_size)
    k_scale, v_scale = _fp8_scales(module)
    return RowParts(spec.head_size, k_scale, v_scale)


def _fp8_scales(module: Attention) -> tuple[float, float]:
    """The scales of the keys and of the values that this layer has, or would have, in an FP8 cache."""
    if module.kv_cache_dtype.startswith("fp8"):
        k_scale = module._k_scale
        v_scale = module._v_scale
    else:
        # A 16-bit layer loads the checkpoint's scales, though it does not apply them. These two parameters are
        # optional by design: vLLM creates them only for a quantization method that has cache scales.
        k_scale = getattr(module, "k_scale", torch.ones(()))
        v_scale = getattr(module, "v_scale", torch.ones(()))
    if k_scale.numel() > 1:
        raise _unsupported("a cache with a scale for each head")
    # A scale that the checkpoint lacks is negative. The keys' then counts as one, and the values' as the keys'.
    key_scale = float(k_scale) if k_scale > 0 else 1.0
    value_scale = float(v_scale) if v_scale > 0 else key_scale
    return key_scale, value_scale


def _total_num_heads(config: VllmConfig, module: Attention, spec: AttentionSpec) -> int:
    """The layer's distinct KV heads, over all tensor parallel ranks."""
    tp_size = config.parallel_config.tensor_parallel_size
    if spec.num_heads > 1:
        return spec.num_heads * tp_size
    # Where each rank has one head, several ranks may hold copies of the same.
    model_config = config.speculative_config.draft_model_config if module.is_draft_layer else config.model_config
    return min(model_config.get_total_num_kv_heads(), tp_size)


def typed_views(
    config: VllmConfig, kv_caches: Mapping[str, torch.Tensor], layers: Mapping[str, TransferLayer], block_size: int
) -> dict[str, torch.Tensor]:
    """The cache's own tensors, as [blocks, heads, slots, row], with the dtypes by which kernels tell formats apart."""
    modules = config.compilation_config.static_forward_context
    views = {}
    for name, layer in layers.items():
        if name not in kv_caches:  # A prefill pool makes the 4-bit cache's recent layers from its others.
            continue
        cache = kv_caches[name]
        if layer.state_form:  # Its page is padded to the size of attention's, which the pools need not share.
            views[name] = cache.view(len(cache), 1, 1, -1).view(torch.uint8)[..., : layer.row_size]
            continue
        _require_transferable_layout(config, cache, block_size // layer.block_divisor)
        if _module_format(config, modules[name]) == "fp8_e4m3":
            cache = cache.view(FP8)  # vLLM holds it as uint8, which the kernels would take for `DS_MLA`.
        views[name] = cache
    return views


def _require_transferable_layout(config: VllmConfig, cache: torch.Tensor, block_size: int) -> None:
    if config.cache_config.get_resolved_kv_cache_layout().name != LAYOUT or not cache[0].is_contiguous():
        raise _unsupported(f"a cache in another layout than {LAYOUT}", "unset VLLM_KV_CACHE_LAYOUT")
    num_slots = cache.shape[2]
    if num_slots != block_size:
        fix = (
            "name an --attention-backend that does not"
            if config.model_config.is_hybrid
            else f"use --block-size {num_slots}"
        )
        raise _unsupported(f"blocks that attention splits into blocks of {num_slots}", fix)
