"""A prefill rank's half of vLLM's NIXL connector. It fills the staging buffer, and lets NIXL serve it."""

from collections.abc import Mapping

import torch
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.kv_cache_interface import KVCacheConfig

from attention_backends.kernels import conversion
from attention_backends.kernels.devices import kernels_of
from engine_ext.handoff.checksums import Pending
from engine_ext.handoff.layers import as_staged, typed_views
from engine_ext.handoff.peer import PeerWorker
from engine_ext.handoff.prefill.staging import Order, Staging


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
        staged = as_staged(cache, staging.layers, staging.blocks)
        super().__init__(config, engine_id, staged, staging.layers, staging.cache_format)
        self.register_kv_caches(staging.views)
        self._kernels = kernels_of(conversion, staging.memory.device)
        self.stage(Order("", [[0]] * len(cache.kv_cache_groups), [0])).read()  # Compiles the kernels.

    def _sync_block_size_with_kernel(self) -> None:
        """No attention kernel reads these blocks."""
        self._logical_num_blocks = self.num_blocks

    def stage(self, order: Order) -> Pending:
        groups, end = [], len(order.staging)
        for group, blocks in zip(self.kv_cache_config.kv_cache_groups, order.blocks, strict=True):
            groups.append((written := order.staging[end - len(blocks) :], range(end - len(blocks), end)))
            moves = async_tensor_h2d([blocks, written], self.summer.device, torch.int64)
            for name in group.layer_names:
                self._kernels.convert(self.sources[name], self.staging.views[name], moves, self.layers[name].row)
        return self.summer.start(order.request_id, groups)

    def describe(self) -> str:
        tokens, size = self.staging.blocks * self.block_size, self.staging.memory.nbytes / 2**20
        return f"sends {self.terms.cache} blocks with checksums, from a staging buffer of {tokens:,} tokens, {size:,.1f} MiB"
