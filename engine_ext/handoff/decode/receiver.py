"""A decode rank's side of a handoff: a load counts as finished only once its blocks have been checksummed."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import ReqMeta
from vllm.v1.kv_cache_interface import KVCacheConfig

from engine_ext.handoff.checksums import Checksums, Pending, Reports
from engine_ext.handoff.layers import describe_layers, format_of, typed_views
from engine_ext.handoff.peer import PeerWorker
from quant_methods.options import read_options


def loaded_indices(loaded: int, blocks: int, shards: int, shard: int) -> range:
    """The places in a prompt of `blocks` blocks of a rank's last `loaded` ones. Context parallel ranks take turns."""
    return range((-(-blocks // shards) - loaded) * shards + shard, blocks, shards)


class Receiver(PeerWorker):
    def __init__(self, config: VllmConfig, engine_id: str, cache: KVCacheConfig) -> None:
        cache_format = format_of(config)
        super().__init__(config, engine_id, cache, describe_layers(config, cache, cache_format), cache_format)
        self._verifies = read_options(config.additional_config).guard != "off"
        self._pending: dict[str, Pending] = {}
        self._checksums: list[Checksums] = []

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        super().register_kv_caches(typed_views(self.vllm_config, kv_caches, self.layers))
        self._module = torch.get_device_module(self.summer.device)
        self._stream = self._module.Stream()  # No step uses these blocks yet, so none has to end first.

    def get_transfer_results(self) -> KVConnectorTransferResults:
        loads = dict(self._recving_metadata)
        results = super().get_transfer_results()
        for request_id in results.finished_recving - results.failed_recving if self._verifies else ():
            results.finished_recving.remove(request_id)
            with self._module.stream(self._stream):
                self._pending[request_id] = self.summer.start(request_id, self._loaded(loads[request_id]))
        for request_id in [request_id for request_id, pending in self._pending.items() if pending.copied.query()]:
            self._checksums += self._pending.pop(request_id).read()
            results.finished_recving.add(request_id)
        return results

    def _loaded(self, load: ReqMeta) -> list[Any]:
        blocks, groups = -(-load.remote.num_tokens // self.block_size), []
        for ids in load.local_block_ids:
            indices = loaded_indices(len(ids), blocks, self.dcp_size, self.dcp_rank)
            groups.append((ids[: len(indices)], indices))
        return groups

    def take_reports(self) -> Reports | None:
        checksums, self._checksums = self._checksums, []
        return Reports(checksums) if checksums else None

    def describe(self) -> str:
        return f"takes {self.terms.cache} blocks{', and verifies each' if self._verifies else ' unverified'}"
