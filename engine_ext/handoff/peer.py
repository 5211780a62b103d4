"""What the two pools' halves of vLLM's NIXL connector share: the terms, and a handshake that compares them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import NixlHandshakePayload
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_scheduler import NixlPullConnectorScheduler
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_worker import NixlPullConnectorWorker
from vllm.v1.kv_cache_interface import KVCacheConfig

from engine_ext.handoff.checksums import HeadSummer
from engine_ext.handoff.layers import Layer
from engine_ext.handoff.terms import Terms, terms_of, with_layers
from engine_ext.hashing.identity import hashed


class Refusal(NamedTuple):
    reason: str  # A sentence for the client and the log.
    is_lasting: bool = False  # The pools are set up wrongly, and a retry would fail too.


@dataclass
class Introduction(NixlHandshakePayload):
    """What a worker tells its own scheduler, beside what NIXL tells the other pool."""

    terms: Terms
    layers: dict[str, Layer]
    groups: dict[str, int]  # Of each layer. A scheduler's own list has only the first pipeline stage's layers.
    blocks: int


class PeerWorker(NixlPullConnectorWorker):
    def __init__(
        self, config: VllmConfig, engine_id: str, cache: KVCacheConfig, layers: dict[str, Layer], cache_format: str
    ) -> None:
        super().__init__(config, engine_id, cache)
        self.layers, self.terms = layers, terms_of(config, cache_format)

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        super().register_kv_caches(kv_caches)
        self.summer = HeadSummer(self.kv_cache_config, self.layers, kv_caches, self.tp_rank)
        agent, own = self.xfer_handshake_metadata.agent_metadata_bytes, self._hash(self.world_size, self.pp_size)
        layers = self.layers, self.kv_cache_config.transfer_group_index_by_layer
        self.xfer_handshake_metadata: Introduction = Introduction(own, agent, self.terms, *layers, self.num_blocks)

    def _compat_backend_name(self) -> str:
        """The pools' backends may differ."""
        return ""

    def _hash(self, ranks: int, stages: int) -> str:
        terms = self.terms
        return hashed([terms.version, self.enforce_compat_hash and terms.model, terms.cache, ranks, stages])

    def _nixl_handshake(
        self, host: str, port: int, ranks: int, engine_id: str, shards: int, stages: int, *others: Any
    ) -> Any:
        """vLLM remembers a peer's sizes as the first request gave them, so the hash covers those too."""
        self.compat_hash = self._hash(ranks, stages)
        return super()._nixl_handshake(host, port, ranks, engine_id, shards, stages, *others)


class PeerScheduler(NixlPullConnectorScheduler):
    def meet(self, workers: list[Introduction]) -> None:
        layers = {name: layer for worker in workers for name, layer in worker.layers.items()}
        groups = {name: group for worker in workers for name, group in worker.groups.items()}
        self.terms = with_layers(workers[0].terms, layers, groups)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.terms.block_size)
