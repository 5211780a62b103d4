"""A prefill rank's staging buffer: blocks in the decode pool's format, which NIXL serves in place of the cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from engine_ext.handoff.layers import Layer, describe_layers


class Order(NamedTuple):
    """A prompt whose last token is in this step. Under a window, a group sends only its last blocks."""

    request_id: str
    blocks: Sequence[Sequence[int]]  # In each cache group.
    staging: Sequence[int]  # One for each block of the prompt. Every layer has its own memory, so groups share these.


class Staging:
    def __init__(self, config: VllmConfig, cache: KVCacheConfig, cache_format: str, blocks: int, device: Any) -> None:
        self.cache_format, self.blocks, slots = cache_format, blocks, config.cache_config.block_size
        self.layers: dict[str, Layer] = describe_layers(config, cache, cache_format)
        sizes = [blocks * slots * layer.token_bytes for layer in self.layers.values()]
        self.memory = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        self.views = {
            name: part.view(layer.dtype).view(blocks, len(layer.heads), slots, layer.size)
            for (name, layer), part in zip(self.layers.items(), self.memory.split(sizes), strict=True)
        }
