"""A prefill rank's staging buffer: blocks in the decode pool's format, which NIXL serves in place of the cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from engine_ext.cache_format.choice import decoding_format
from engine_ext.handoff.checksums import PromptBlocks
from engine_ext.handoff.layers import describe_layers
from engine_ext.handoff.prefill.packing import as_int4
from quant_methods.formats import INT4_CACHE


class StagingOrder(NamedTuple):
    """The scheduler's order to every rank, to stage a prompt whose last token is in this step."""

    request_id: str
    num_tokens: int
    # For each of this pool's cache groups, the blocks to read. One with a window or a state lists only the last.
    cache_block_ids: Sequence[Sequence[int]]
    # For each of the decode pool's, the blocks to fill. Every layer has memory of its own, so all use the same ids.
    staged_blocks: Sequence[PromptBlocks]


def as_handed_over(config: VllmConfig, kv_cache_config: KVCacheConfig) -> KVCacheConfig:
    """A prefill pool's configuration of its cache, with the decode pool's groups."""
    return as_int4(kv_cache_config) if decoding_format(config) == INT4_CACHE else kv_cache_config


class StagingBuffer:
    """One allocation, of which each layer has a view as [blocks, heads, slots, row]."""

    def __init__(
        self,
        config: VllmConfig,
        kv_cache_config: KVCacheConfig,
        cache_format: str,
        num_blocks: int,
        device: torch.device,
    ) -> None:
        self.cache_format = cache_format
        self.num_blocks = num_blocks
        self.layers = describe_layers(config, as_handed_over(config, kv_cache_config), cache_format)

        block_size = config.cache_config.block_size
        layer_bytes = [num_blocks * layer.block_bytes(block_size) for layer in self.layers.values()]
        self.memory = torch.zeros(sum(layer_bytes), dtype=torch.uint8, device=device)
        self.views: dict[str, torch.Tensor] = {}
        for (name, layer), memory in zip(self.layers.items(), self.memory.split(layer_bytes), strict=True):
            self.views[name] = memory.view(layer.dtype).view(num_blocks, *layer.block_shape(block_size))

    def as_kv_cache_config(self, kv_cache_config: KVCacheConfig) -> KVCacheConfig:
        """The cache's configuration with this buffer's sizes, by which vLLM's connector takes it for a cache."""
        groups = []
        for group in kv_cache_config.kv_cache_groups:
            specs = {}
            for name, spec in group.kv_cache_specs.items():
                layer = self.layers[name]
                row = {} if layer.state_form else {"state_content_bytes": layer.row_bytes}
                specs[name] = replace(spec, page_size_padded=None, **row)
            groups.append(replace(group, kv_cache_specs=specs))
        return replace(kv_cache_config, num_blocks=self.num_blocks, kv_cache_groups=groups)
