"""vLLM's NIXL connector, with snug's classes in place of its two halves.

              In the scheduler    In each worker
Prefill pool  PrefillSide         Sender
Decode pool   DecodeSide          Receiver
"""

from functools import partial
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import NixlBaseConnector, NixlPullConnector
from vllm.v1.kv_cache_interface import KVCacheConfig

from engine_ext.handoff.checksums import ChecksumReport
from engine_ext.handoff.decode.receiver import Receiver
from engine_ext.handoff.decode.scheduler import DecodeSide
from engine_ext.handoff.layers import LAYOUT
from engine_ext.handoff.prefill.scheduler import PrefillSide
from engine_ext.handoff.prefill.sender import Sender
from engine_ext.handoff.prefill.staging import StagingBuffer, as_handed_over


class NixlConnector(NixlPullConnector):
    connector_worker: Any  # A Sender or a Receiver.

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        # This skips our parent's constructor, which would start vLLM's own halves.
        NixlBaseConnector.__init__(self, vllm_config, role, kv_cache_config)
        self._is_prefill = self.kv_transfer_config.is_kv_producer
        if self._is_prefill:
            kv_cache_config = as_handed_over(vllm_config, kv_cache_config)
        if role == KVConnectorRole.SCHEDULER:
            side = PrefillSide if self._is_prefill else DecodeSide
            self.connector_scheduler = side(vllm_config, self.engine_id, kv_cache_config)
        elif self._is_prefill:
            self._make_sender = partial(Sender, vllm_config, self.engine_id, kv_cache_config)
        else:
            self.connector_worker = Receiver(vllm_config, self.engine_id, kv_cache_config)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str:
        return LAYOUT

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        if self._is_prefill:
            self._source_caches = kv_caches  # NIXL gets the staging buffer in their place.
        else:
            super().register_kv_caches(kv_caches)

    def start_sender(self, staging: StagingBuffer) -> Sender:
        """A prefill worker calls this once it has both the cache and the staging buffer."""
        self.connector_worker = self._make_sender(self._source_caches, staging)
        return self.connector_worker

    def set_host_xfer_buffer_ops(self, copy_operation: Any) -> None:
        """A pool has no host buffer."""

    def build_connector_worker_meta(self) -> ChecksumReport | None:
        if self._is_prefill:
            return None  # Its worker adds the report to the step's output itself, after sampling.
        return self.connector_worker.take_report()
