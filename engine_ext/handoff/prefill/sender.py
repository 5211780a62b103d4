"""A prefill rank's half of vLLM's NIXL connector. It fills the staging buffer, and lets NIXL serve it."""

import math
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.kv_cache_interface import KVCacheConfig

from attention_backends.kernels import conversion
from attention_backends.kernels.devices import kernels_of
from engine_ext.handoff.checksums import PendingChecksums, PromptBlocks
from engine_ext.handoff.layers import block_size_of, typed_views
from engine_ext.handoff.peer import PeerWorker
from engine_ext.handoff.prefill.packing import Packer
from engine_ext.handoff.prefill.staging import StagingBuffer, StagingOrder
from quant_methods.formats import INT4_CACHE

# While prompts wait for staging blocks, a handoff loses its own once it has gone without a decode pool's heartbeat for
# these parts of a lease. Before the first, nobody has claimed it.
_FIRST_HEARTBEAT_LEASES = 1 / 10  # Three seconds by default.
_NEXT_HEARTBEAT_LEASES = 1 / 3


class Sender(PeerWorker):
    """To the vLLM class that this extends, the staging buffer is the cache. NIXL never sees the real one."""

    _is_short_of_staging = False

    def __init__(
        self,
        config: VllmConfig,
        engine_id: str,
        kv_cache_config: KVCacheConfig,
        kv_caches: Mapping[str, torch.Tensor],
        staging: StagingBuffer,
    ) -> None:
        self.staging = staging
        self._cache_views = typed_views(config, kv_caches, staging.layers, block_size_of(kv_cache_config))
        staged_config = staging.as_kv_cache_config(kv_cache_config)
        super().__init__(config, engine_id, staged_config, staging.layers, staging.cache_format)
        self._lease_seconds = config.kv_transfer_config.get_from_extra_config("kv_lease_duration", 30)
        self._heartbeat_deadlines: dict[str, float] = {}  # By the request id of each leased handoff.
        self.register_kv_caches(staging.views)
        self._conversion_kernels = kernels_of(conversion, staging.memory.device)
        if staging.cache_format == INT4_CACHE:
            self._packer = Packer(kv_cache_config, self._cache_views, staging.views)
        self._warm_up_conversion()

    def _warm_up_conversion(self) -> None:
        """Compiles the kernels, so that the first handoff does not wait for them."""
        num_groups = len(self.kv_cache_config.kv_cache_groups)
        self.stage(StagingOrder("", 1, [[0]] * num_groups, [PromptBlocks([0], range(1))] * num_groups)).read()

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

    def start_load_kv(self, metadata: Any) -> None:
        """vLLM calls this in every step, and here starts the leases of the requests that have finished."""
        super().start_load_kv(metadata)
        for request_id in metadata.reqs_to_send:
            self._heartbeat_deadlines[request_id] = monotonic() + _FIRST_HEARTBEAT_LEASES * self._lease_seconds
        self._is_short_of_staging = metadata.is_short_of_staging

    def _handle_heartbeat(self, payload: str) -> None:
        super()._handle_heartbeat(payload)
        for request_id in self._heartbeat_deadlines.keys() & payload.split(","):
            self._heartbeat_deadlines[request_id] = monotonic() + _NEXT_HEARTBEAT_LEASES * self._lease_seconds

    def get_transfer_results(self) -> KVConnectorTransferResults:
        """Ends early the leases that nobody claims, so that a dead decode pool does not stall the others."""
        results = super().get_transfer_results()  # It reads the heartbeats that have come during the step.
        now = monotonic()
        for request_id, deadline in list(self._heartbeat_deadlines.items()):
            if request_id not in self._reqs_to_send:
                del self._heartbeat_deadlines[request_id]
            elif self._is_short_of_staging and deadline < now:
                self._reqs_to_send[request_id] = -math.inf
        return results

    def stage(self, order: StagingOrder) -> PendingChecksums:
        """Launches the conversion of a prompt's blocks, and then their checksums. It waits for neither."""
        if self.staging.cache_format == INT4_CACHE:
            self._packer.pack(order.num_tokens, order.cache_block_ids[0], *order.staged_blocks)
        else:
            groups = self.kv_cache_config.kv_cache_groups
            for group, source_ids, blocks in zip(groups, order.cache_block_ids, order.staged_blocks, strict=True):
                self._convert_blocks(group.layer_names, source_ids, blocks.block_ids)
        return self.checksummer.start(order.request_id, order.staged_blocks)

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
            if self.layers[name].state_form:
                target[target_ids] = source[source_ids]
            else:
                self._conversion_kernels.convert(source, target, source_ids, target_ids, self.layers[name].parts)
