"""A prefill rank's staging pool: pages in the decode pool's format, which NIXL serves in place of the cache."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.kv_cache_interface import KVCacheConfig

from engine_ext.guard.worker.inspector import kernels_of
from engine_ext.handoff.checksums import Pending
from engine_ext.handoff.layers import Layer, as_staged, describe_layers, typed_views
from engine_ext.handoff.peer import PeerWorker


class Order(NamedTuple):
    """A prompt whose last token is in this step. Under a window, a group sends only its last pages."""

    request_id: str
    pages: Sequence[Sequence[int]]  # In each cache group.
    staging: Sequence[int]  # One for each page of the prompt. Every layer has its own memory, so groups share these.


class Staging:
    def __init__(self, config: VllmConfig, cache: KVCacheConfig, cache_format: str, pages: int, device: Any) -> None:
        self.cache_format, self.pages, slots = cache_format, pages, config.cache_config.block_size
        self.layers: dict[str, Layer] = describe_layers(config, cache, cache_format)
        sizes = [pages * slots * layer.token_bytes for layer in self.layers.values()]
        self.memory = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        self.views = {
            name: part.view(layer.dtype).view(pages, len(layer.heads), slots, layer.size)
            for (name, layer), part in zip(self.layers.items(), self.memory.split(sizes), strict=True)
        }


class Sender(PeerWorker):
    def __init__(
        self,
        config: VllmConfig,
        engine_id: str,
        cache: KVCacheConfig,
        caches: Mapping[str, torch.Tensor],
        staging: Staging,
    ) -> None:
        self.staging, self.sources = staging, typed_views(config, caches, staging.layers)
        staged = as_staged(cache, staging.layers, staging.pages)
        super().__init__(config, engine_id, staged, staging.layers, staging.cache_format)
        self.register_kv_caches(staging.views)
        self._kernels = kernels_of("conversion", staging.memory.device)
        self.stage(Order("", [[0]] * len(cache.kv_cache_groups), [0])).read()  # Compiles the kernels.

    def _sync_block_size_with_kernel(self) -> None:
        """No attention kernel reads these pages."""
        self._logical_num_blocks = self.num_blocks

    def stage(self, order: Order) -> Pending:
        groups, end = [], len(order.staging)
        for group, pages in zip(self.kv_cache_config.kv_cache_groups, order.pages, strict=True):
            groups.append((written := order.staging[end - len(pages) :], range(end - len(pages), end)))
            moves = async_tensor_h2d([pages, written], self.digester.device, torch.int64)
            for name in group.layer_names:
                self._kernels.convert(self.sources[name], self.staging.views[name], moves, self.layers[name].row)
        return self.digester.start(order.request_id, groups)

    def describe(self) -> str:
        tokens, size = self.staging.pages * self.block_size, self.staging.memory.nbytes / 2**20
        return f"sends {self.terms.cache} pages with digests, from a staging pool of {tokens:,} tokens, {size:,.1f} MiB"
