"""The KV connectors whose loads are verified. They go by name, since importing one may need its package.

    A pool's connector      verifies each handoff itself.
    An offloading one       has a store of this engine's own. scheduler/store.py follows blocks there and back.
    NIXL and Mooncake       get vLLM's own checksums, where it has them.

What any other loads is taken on trust.
"""

from collections.abc import Iterator
from copy import copy
from typing import Any

from vllm.config import KVTransferConfig, VllmConfig
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheConfig

from engine_ext.extend.releases import HAS_KV_CHECKSUMS, has_kv_checksum
from quant_methods.options import NAME, Options

SIMPLE_OFFLOADING = "SimpleCPUOffloadConnector"
OFFLOADING = "OffloadingConnector"
_PEER_TO_PEER = (
    "NixlConnector",
    "NixlPullConnector",
    "NixlPushConnector",
    "MooncakeConnector",
    "MooncakePullConnector",
)

# This key of `additional_config` says that snug, and not the user, has turned on `enable_kv_checksum`.
KV_CHECKSUM_KEY = f"{NAME}_kv_checksum"


def is_kind(connector: Any, name: str) -> bool:
    return any(base.__name__ == name for base in type(connector).__mro__)


def leaf_connectors(connector: Any) -> list[Any]:
    if connector is None:
        return []
    if is_kind(connector, "MultiConnector"):
        return [leaf for child in connector._connectors for leaf in leaf_connectors(child)]
    return [connector]


def leaf_metadata(connector: Any, metadata: Any) -> list[Any]:
    """A step's metadata for each of `leaf_connectors`."""
    if not is_kind(connector, "MultiConnector"):
        return [metadata]
    children = zip(connector._connectors, metadata.metadata, strict=True)
    return [leaf for child, own in children for leaf in leaf_metadata(child, own)]


def has_own_store(connector: Any) -> bool:
    """Other stores cannot be reset, or are shared and cannot be while requests run."""
    return is_kind(connector, SIMPLE_OFFLOADING) or is_kind(connector, OFFLOADING)


def followed_store(connector: Any, cache: KVCacheConfig) -> Any:
    """The first connector in whose store a slot always holds the very block that this engine put there, or None."""
    if any(group.prefix_replay_tokens for group in cache.kv_cache_groups):
        return None  # A replayed prefix is rewritten, perhaps while it is being stored.
    for leaf in leaf_connectors(connector):
        if is_kind(leaf, SIMPLE_OFFLOADING):
            return leaf
        if is_kind(leaf, OFFLOADING):
            settings = leaf._kv_transfer_config.kv_connector_extra_config
            has_one_tier = settings.get("spec_name", "CPUOffloadingSpec") == "CPUOffloadingSpec"
            if has_one_tier and not settings.get("canonical_layout"):  # That layout mixes several ranks' bytes.
                return leaf
    return None


def is_store_writer(store: Any) -> bool:
    """Where ranks hold copies of a cache, vLLM stores one rank's and gives it to all. Copies may differ in a bit."""
    return not is_kind(store, OFFLOADING) or store.connector_worker._is_store_writer


def is_peer_to_peer(connector: Any) -> bool:
    return connector._kv_transfer_config.kv_connector in _PEER_TO_PEER


def use_kv_checksums(config: VllmConfig, options: Options) -> None:
    """Turns on vLLM's checksums between peers. They need vLLM 0.36 and a GPU."""
    transfer = config.kv_transfer_config
    wants_checksums = options.guard != "off" and options.checksums and options.role == "both"
    if transfer is None or not wants_checksums or not HAS_KV_CHECKSUMS or not current_platform.is_cuda():
        return
    if not has_kv_checksum(transfer) and any(name in _PEER_TO_PEER for name in _connector_names(transfer)):
        config.kv_transfer_config = copy(transfer)  # The user may pass the same one to another engine.
        config.kv_transfer_config.enable_kv_checksum = True
        config.additional_config[KV_CHECKSUM_KEY] = True


def _connector_names(transfer: KVTransferConfig) -> Iterator[str | None]:
    yield transfer.kv_connector
    for child in transfer.kv_connector_extra_config.get("connectors", ()):
        yield child.get("kv_connector")
