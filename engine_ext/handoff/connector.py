"""vLLM's NIXL connector, with snug's two sides in place of its own."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import NixlBaseConnector, NixlPullConnector
from vllm.v1.kv_cache_interface import KVCacheConfig

from engine_ext.handoff.checksums import Reports
from engine_ext.handoff.decode.receiver import Receiver
from engine_ext.handoff.decode.scheduler import DecodeSide
from engine_ext.handoff.layers import LAYOUT
from engine_ext.handoff.prefill.scheduler import PrefillSide
from engine_ext.handoff.prefill.sender import Sender
from engine_ext.handoff.prefill.staging import Staging


class NixlConnector(NixlPullConnector):
    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        NixlBaseConnector.__init__(self, vllm_config, role, kv_cache_config)  # Our parent would start its own sides.
        self._sends, self._arguments = (
            self.kv_transfer_config.is_kv_producer,
            (vllm_config, self.engine_id, kv_cache_config),
        )
        if role == KVConnectorRole.SCHEDULER:
            self.connector_scheduler = (PrefillSide if self._sends else DecodeSide)(*self._arguments)
        elif not self._sends:
            self.connector_worker: Any = Receiver(*self._arguments)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str:
        return LAYOUT

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._caches = kv_caches
        if not self._sends:
            super().register_kv_caches(kv_caches)

    def open(self, staging: Staging) -> Sender:
        """A prefill worker's side starts here, once it has both the cache and the staging buffer."""
        self.connector_worker = Sender(*self._arguments, self._caches, staging)
        return self.connector_worker

    def set_host_xfer_buffer_ops(self, copy_operation: Any) -> None:
        """A pool has no host buffer."""

    def build_connector_worker_meta(self) -> Reports | None:
        return None if self._sends else self.connector_worker.take_reports()
