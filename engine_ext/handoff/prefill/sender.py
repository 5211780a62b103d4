"""A prefill rank's half of vLLM's NIXL connector. It fills the staging buffer, and lets NIXL serve it."""

from collections.abc import Mapping, Sequence

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.kv_cache_interface import KVCacheConfig

from attention_backends.kernels import conversion
from attention_backends.kernels.devices import kernels_of
from engine_ext.handoff.checksums import PendingChecksums, PromptBlocks
from engine_ext.handoff.layers import typed_views
from engine_ext.handoff.peer import PeerWorker
from engine_ext.handoff.prefill.staging import StagingBuffer, StagingOrder


class Sender(PeerWorker):
    """To the vLLM class that this extends, the staging buffer is the cache. NIXL never sees the real one."""

    def __init__(
        self,
        config: VllmConfig,
        engine_id: str,
        kv_cache_config: KVCacheConfig,
        kv_caches: Mapping[str, torch.Tensor],
        staging: StagingBuffer,
    ) -> None:
        self.staging = staging
        self._cache_views = typed_views(config, kv_caches, staging.layers)
        staged_config = staging.as_kv_cache_config(kv_cache_config)
        super().__init__(config, engine_id, staged_config, staging.layers, staging.cache_format)
        self.register_kv_caches(staging.views)
        self._conversion_kernels = kernels_of(conversion, staging.memory.device)
        self._warm_up_conversion()

    def _warm_up_conversion(self) -> None:
        """Compiles the kernels, so that the first handoff does not wait for them."""
        cache_block_ids = [[0] for _ in self.kv_cache_config.kv_cache_groups]
        self.stage(StagingOrder("", cache_block_ids, staging_block_ids=[0])).read()

    def _sync_block_size_with_kernel(self) -> None:
        """vLLM would split the blocks to suit the attention kernel, but none reads the staging buffer."""
        self._logical_num_blocks = self.num_blocks

    def _fit_to_publish(self) -> bytes:
        is_first_rank = self.tp_rank == 0 and get_pp_group().is_first_rank
        return self.fit.to_bytes() if self.fit and is_first_rank else b""

    def describe(self) -> str:
        num_tokens = self.staging.num_blocks * self.block_size
        mebibytes = self.staging.memory.nbytes / 2**20
        return (
            f"sends {self.terms.cache} blocks with checksums, "
            f"from a staging buffer of {num_tokens:,} tokens, {mebibytes:,.1f} MiB"
        )

    def stage(self, order: StagingOrder) -> PendingChecksums:
        """Launches the conversion of a prompt's blocks, and then their checksums. It waits for neither."""
        num_prompt_blocks = len(order.staging_block_ids)
        blocks_by_group = []
        for group, cache_block_ids in zip(self.kv_cache_config.kv_cache_groups, order.cache_block_ids, strict=True):
            first_index = num_prompt_blocks - len(cache_block_ids)  # Zero, unless the group has a window.
            staging_block_ids = order.staging_block_ids[first_index:]
            self._convert_blocks(group.layer_names, cache_block_ids, staging_block_ids)
            blocks_by_group.append(PromptBlocks(staging_block_ids, range(first_index, num_prompt_blocks)))
        return self.checksummer.start(order.request_id, blocks_by_group)

    def _convert_blocks(
        self, layer_names: Sequence[str], cache_block_ids: Sequence[int], staging_block_ids: Sequence[int]
    ) -> None:
        # Both lists reach the device in one copy.
        source_ids, target_ids = async_tensor_h2d(
            [cache_block_ids, staging_block_ids], self.checksummer.device, torch.int64
        )
        for name in layer_names:
            source = self._cache_views[name]
            target = self.staging.views[name]
            self._conversion_kernels.convert(source, target, source_ids, target_ids, self.layers[name].parts)
