"""What the guard does not check with this model and these settings, for the start-up message."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, SparseCacheRole

from attention_backends.guard.checksums.layout import Layer
from attention_backends.guard.geometry import Geometry
from engine_ext.extend.releases import has_kv_checksum
from engine_ext.guard.connectors import followed_store, is_peer_to_peer, leaf_connectors
from engine_ext.guard.worker.layers import has_checksums
from quant_methods.options import Options


def gaps_in_groups(
    cache: KVCacheConfig, groups: Mapping[int, Geometry], layers: Mapping[int, Sequence[Layer]]
) -> Iterator[str]:
    """`groups` are the guarded ones, and `layers` has those with checksums."""
    for index, group in enumerate(cache.kv_cache_groups):
        specs = group.kv_cache_specs.values()
        if index not in groups:
            yield f"cache group {index} ({group.manager_cls.__name__})"
            continue
        if groups[index].is_recurrent:
            yield f"the bytes of the states in cache group {index}"
        elif layers and not all(has_checksums(spec, groups[index].cp_size > 1) for spec in specs):
            yield f"the bytes of the compressed layers in cache group {index}"
        if not all(layer.is_by_slot for layer in layers.get(index, ())):
            yield f"the bytes of packed layers in cache group {index} until a block is full"
        if any(isinstance(spec, AttentionSpec) and spec.cache_role is SparseCacheRole.INDEXER for spec in specs):
            yield f"the slots that sparse attention derives for itself in cache group {index}"


def gaps_in_settings(config: VllmConfig, options: Options, connector: Any, cache: KVCacheConfig) -> Iterator[str]:
    if not options.checksums:
        yield "the bytes in a block"
    elif envs.VLLM_USE_RUST_FRONTEND:
        yield "every byte before a response ends, since the Rust front end does not wait for that"

    if options.role == "both":  # A pool's connector verifies its own loads.
        store = followed_store(connector, cache) if options.checksums else None
        for leaf in leaf_connectors(connector):
            if leaf is not store and not (is_peer_to_peer(leaf) and has_kv_checksum(config.kv_transfer_config)):
                yield f"what {type(leaf).__name__} loads, which it counts as unverified"
    if config.speculative_config is not None:
        yield "the drafter's own layers and slots"
