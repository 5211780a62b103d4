"""A decode rank's half of vLLM's NIXL connector. It reports a load as finished only together with its checksums."""

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import ReqMeta
from vllm.utils.math_utils import cdiv
from vllm.v1.kv_cache_interface import KVCacheConfig

from engine_ext.handoff.checksums import ChecksumReport, LaneChecksums, PendingChecksums, PromptBlocks
from engine_ext.handoff.layers import describe_layers, own_cache_format, typed_views
from engine_ext.handoff.peer import PeerWorker
from quant_methods.options import Options


def loaded_block_indices(num_loaded: int, num_prompt_blocks: int, dcp_size: int, dcp_rank: int) -> range:
    """The places in the prompt of the blocks that a rank has loaded, which are the last `num_loaded` of its table.

    Context parallel ranks take the prompt's blocks in turn. Their tables are equally long, so a rank's last block may
    lie beyond the prompt, and then has no place.
    """
    table_length = cdiv(num_prompt_blocks, dcp_size)
    num_skipped = table_length - num_loaded  # These were prefix hits, or lie before a window.
    return range(num_skipped * dcp_size + dcp_rank, num_prompt_blocks, dcp_size)


class Receiver(PeerWorker):
    def __init__(self, config: VllmConfig, engine_id: str, kv_cache_config: KVCacheConfig, options: Options) -> None:
        cache_format = own_cache_format(config)
        layers = describe_layers(config, kv_cache_config, cache_format)
        super().__init__(config, engine_id, kv_cache_config, layers, cache_format)
        self._verifies = options.guard != "off"
        self._pending_checksums: dict[str, PendingChecksums] = {}  # By request id.
        self._unreported_checksums: list[LaneChecksums] = []

    def describe(self) -> str:
        if self._verifies:
            return f"takes {self.terms.cache} blocks, and verifies each"
        return f"takes {self.terms.cache} blocks unverified"

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        super().register_kv_caches(typed_views(self.vllm_config, kv_caches, self.layers))
        self._device_module = torch.get_device_module(self.checksummer.device)
        # No step uses a block before it is verified, so the sums need not wait for the main stream.
        self._checksum_stream = self._device_module.Stream()

    def get_transfer_results(self) -> KVConnectorTransferResults:
        """vLLM calls this in every step, for the loads that have ended."""
        if not self._verifies:
            return super().get_transfer_results()
        loads = dict(self._recving_metadata)  # vLLM drops the entry of a load that has ended.
        results = super().get_transfer_results()

        for request_id in results.finished_recving - results.failed_recving:
            results.finished_recving.remove(request_id)
            blocks_by_group = self._loaded_blocks(loads[request_id])
            with self._device_module.stream(self._checksum_stream):
                self._pending_checksums[request_id] = self.checksummer.start(request_id, blocks_by_group)

        for request_id, pending in list(self._pending_checksums.items()):
            if pending.is_ready():
                del self._pending_checksums[request_id]
                self._unreported_checksums += pending.read()
                results.finished_recving.add(request_id)
        return results

    def _loaded_blocks(self, load: ReqMeta) -> list[PromptBlocks]:
        num_prompt_blocks = cdiv(load.remote.num_tokens, self.block_size)
        blocks_by_group = []
        for block_ids in load.local_block_ids:
            block_indices = loaded_block_indices(len(block_ids), num_prompt_blocks, self.dcp_size, self.dcp_rank)
            blocks_by_group.append(PromptBlocks(block_ids[: len(block_indices)], block_indices))
        return blocks_by_group

    def take_report(self) -> ChecksumReport | None:
        """The checksums of the loads that have been reported as finished since the last call."""
        if not self._unreported_checksums:
            return None
        report = ChecksumReport(self._unreported_checksums)
        self._unreported_checksums = []
        return report
