"""The bases of both pools' halves of vLLM's NIXL connector. They work out a pool's terms at start-up."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import NixlHandshakePayload
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_scheduler import NixlPullConnectorScheduler
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_worker import NixlPullConnectorWorker
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from attention_backends.calibrated import applied_calibration
from engine_ext.handoff.checksums import Checksummer
from engine_ext.handoff.layers import TransferLayer, block_size_of, count_prompt_blocks, state_groups
from engine_ext.handoff.secret import name_of_secret, read_secret
from engine_ext.handoff.terms import FITTED, Terms, terms_of, with_layers
from engine_ext.loading.identity import hashed


class Refusal(NamedTuple):
    """Why a pool will not take part in a handoff, or will not use its blocks."""

    reason: str  # A sentence for the client and the log.
    is_lasting: bool = False  # The pools are set up wrongly, and a retry would fail too.


@dataclass
class Introduction(NixlHandshakePayload):
    """What a worker tells its own scheduler at start-up. Only the inherited fields go on to the other pool."""

    terms: Terms
    layers: dict[str, TransferLayer]
    group_ids: dict[str, int]  # By layer. The scheduler's own cache groups list only the first pipeline stage's layers.
    num_blocks: int  # Of the staging buffer in a prefill pool, and of the cache in a decode pool.
    fit_digest: str  # Empty without a fit of the keys.
    fit_bytes: bytes  # As a calibration file. Only a prefill pool's first rank has them.


class PeerWorker(NixlPullConnectorWorker):
    """The base of `Sender` and `Receiver`."""

    xfer_handshake_metadata: NixlHandshakePayload

    def __init__(
        self,
        config: VllmConfig,
        engine_id: str,
        kv_cache_config: KVCacheConfig,
        layers: dict[str, TransferLayer],
        cache_format: str,
    ) -> None:
        super().__init__(config, engine_id, kv_cache_config)
        self.layers = layers
        self.terms = terms_of(config, cache_format, block_size_of(kv_cache_config))
        self.fit = applied_calibration(config) if self.terms.calibration == FITTED else None
        self.fit_digest = self.fit.digest() if self.fit else ""

    def describe(self) -> str:
        """For the start-up message."""
        raise NotImplementedError

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        super().register_kv_caches(kv_caches)
        self.checksummer = Checksummer(self.kv_cache_config, self.layers, kv_caches, self.tp_rank)
        self.xfer_handshake_metadata = Introduction(
            compatibility_hash=self._handshake_hash(self.world_size, self.pp_size),
            agent_metadata_bytes=self.xfer_handshake_metadata.agent_metadata_bytes,
            terms=self.terms,
            layers=self.layers,
            group_ids=self.kv_cache_config.transfer_group_index_by_layer,
            num_blocks=self.num_blocks,
            fit_digest=self.fit_digest,
            fit_bytes=self._fit_to_publish(),
        )

    def _fit_to_publish(self) -> bytes:
        return b""

    def _compat_backend_name(self) -> str:
        """The pools' attention backends may differ, so neither gives NIXL a name to compare."""
        return ""

    def _handshake_hash(self, tp_size: int, pp_size: int) -> str:
        """Stands in for vLLM's compatibility hash, which would refuse pools of different precisions.

        It covers the prefill pool's parallel sizes, because vLLM remembers them as the first request gave them. A
        request with false sizes thus fails its handshake, and spoils no later one.
        """
        model = self.terms.model if self.enforce_compat_hash else None
        return hashed([self.terms.version, model, self.terms.cache, tp_size, pp_size])

    def _nixl_handshake(
        self,
        host: str,
        port: int,
        remote_tp_size: int,
        expected_engine_id: str,
        remote_dcp_size: int,
        remote_pp_size: int,
        notif_agents_only: bool,
    ) -> Any:
        self.compat_hash = self._handshake_hash(remote_tp_size, remote_pp_size)  # What the prefill pool must answer.
        return super()._nixl_handshake(
            host, port, remote_tp_size, expected_engine_id, remote_dcp_size, remote_pp_size, notif_agents_only
        )


class PeerScheduler(NixlPullConnectorScheduler):
    """The base of `PrefillSide` and `DecodeSide`."""

    terms: Terms

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._secret = read_secret()
        self._state_groups = state_groups(self.kv_cache_config)

    def staging_usage(self) -> float:
        """From 0 to 1. Only a prefill pool has a staging buffer."""
        return 0

    def screen(self, request: Request) -> Refusal | None:
        """Sees a new request before vLLM does, and leaves it only the `kv_transfer_params` that vLLM is to act on."""
        raise NotImplementedError

    def _learn_terms(self, workers: Sequence[Introduction]) -> None:
        layers: dict[str, TransferLayer] = {}
        group_ids: dict[str, int] = {}
        for worker in workers:
            layers.update(worker.layers)
            group_ids.update(worker.group_ids)
        terms = msgspec.structs.replace(workers[0].terms, secret=name_of_secret(self._secret))
        self.terms = with_layers(terms, layers, group_ids)

    def _as_tables(self, block_ids: Sequence[int], num_tokens: int) -> tuple[list[int], ...]:
        """A prompt's blocks in each cache group, as vLLM would hold them. A state is followed by one for each draft."""
        tables = [list(block_ids[:num_blocks]) for num_blocks in count_prompt_blocks(self.kv_cache_config, num_tokens)]
        for group in self._state_groups:
            tables[group] = tables[group][-1:] * (1 + self._ssm_spec_blocks[group])
        return tuple(tables)

    def _count_sent_blocks(self, num_tokens: int) -> list[int]:
        """For each cache group. One with a window or a state sends only the prompt's last blocks."""
        whole_prompts = self._as_tables(range(num_tokens), num_tokens)
        return [len(sent) for sent in self.get_exchange_clipped_blocks(whole_prompts)]
