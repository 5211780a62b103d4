"""Hands a 16-bit cache over to a decode pool that has the 4-bit one.

That pool has two caches for each layer, and so two cache groups. The prefill pool shows NIXL the same two, and makes
both from its one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from vllm.utils.math_utils import cdiv
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

from attention_backends.int4.specs import RECENT_SUFFIX, packed_spec, recent_config, row_shape_of
from attention_backends.kernels import int4
from attention_backends.kernels.batch import Batch
from attention_backends.kernels.devices import kernels_of
from attention_backends.kernels.int4.layout import Caches
from engine_ext.extend.releases import with_twin_layers
from engine_ext.handoff.checksums import PromptBlocks

_TOKENS_AT_ONCE = 4096  # The cache has taken nearly all the memory, so the copies must be small.


def _int4_groups(groups: Sequence[KVCacheGroup]) -> list[KVCacheGroup]:
    (group,) = groups
    packed_specs = {name: packed_spec(spec) for name, spec in group.kv_cache_specs.items()}
    recent_layers = {name + RECENT_SUFFIX: recent_config(spec) for name, spec in packed_specs.items()}
    return [replace(group, kv_cache_specs=packed_specs), KVCacheGroup.from_layers(recent_layers)]


def as_int4(cache: KVCacheConfig) -> KVCacheConfig:
    """The groups and layers that the decode pool has."""
    return with_twin_layers(cache, _int4_groups, RECENT_SUFFIX)


class Packer:
    """Passes a prompt through the kernels that would have written it in the decode pool."""

    def __init__(
        self, config: KVCacheConfig, caches: Mapping[str, torch.Tensor], staging: Mapping[str, torch.Tensor]
    ) -> None:
        """`config` is from `as_int4`. A layer's tensor is [blocks, heads, slots, row]."""
        packed_group, recent_group = config.kv_cache_groups
        spec = next(iter(packed_group.kv_cache_specs.values()))
        self._shape = row_shape_of(spec)
        self._num_heads = spec.num_kv_heads
        self._block_size = packed_group.block_size
        self._recent_block_size = recent_group.block_size
        self._caches = caches
        self._staging = staging
        self._device = next(iter(caches.values())).device
        self._kernels = kernels_of(int4, self._device)

    def pack(self, num_tokens: int, cache_block_ids: Sequence[int], packed: PromptBlocks, recent: PromptBlocks) -> None:
        """Fills the prompt's blocks of both groups in the staging buffer."""
        source_ids, packed_ids, recent_ids = (
            async_tensor_h2d(block_ids, self._device, torch.int64)
            for block_ids in (cache_block_ids, packed.block_ids, recent.block_ids)
        )
        for start in range(0, num_tokens, _TOKENS_AT_ONCE):
            self._pack_run(start, min(start + _TOKENS_AT_ONCE, num_tokens), source_ids, packed_ids)

        oldest = recent.block_indices.start * self._recent_block_size
        positions = torch.arange(oldest, num_tokens, device=self._device)
        slots = _slots(recent_ids, positions - oldest, self._recent_block_size)
        for name in self._caches:
            caches = Caches(self._shape, self._staging[name], self._staging[name + RECENT_SUFFIX])
            self._write_recent(name, caches, source_ids, positions, slots)

    def _pack_run(self, start: int, end: int, source_ids: torch.Tensor, packed_ids: torch.Tensor) -> None:
        """A slot is filled from an earlier position, so the run's own recent cache begins a block before it."""
        size = self._recent_block_size
        first_index = max(start // size - 1, 0)
        positions = torch.arange(first_index * size, end, device=self._device)
        recent_shape = (cdiv(len(positions), size), self._num_heads, size, self._shape.size)
        recent = torch.empty(recent_shape, dtype=torch.float16, device=self._device)
        recent_table = torch.arange(cdiv(end, size), dtype=torch.int32, device=self._device) - first_index
        query_start_loc = torch.arange(2, dtype=torch.int32, device=self._device) * (end - start)
        batch = Batch(query_start_loc, query_start_loc[1:] + start, recent_table[None])
        recent_slots = positions - first_index * size
        packed_slots = _slots(packed_ids, positions[start - end :], self._block_size)
        for name in self._caches:
            caches = Caches(self._shape, self._staging[name], recent)
            self._write_recent(name, caches, source_ids, positions, recent_slots)
            self._kernels.pack(caches, batch, packed_slots)

    def _write_recent(
        self, name: str, caches: Caches, source_ids: torch.Tensor, positions: torch.Tensor, slots: torch.Tensor
    ) -> None:
        rows = self._caches[name][source_ids[positions // self._block_size], :, positions % self._block_size]
        self._kernels.write_recent(caches, *rows.tensor_split([self._shape.head_size], -1), slots)


def _slots(block_ids: torch.Tensor, positions: torch.Tensor, block_size: int) -> torch.Tensor:
    return block_ids[positions // block_size] * block_size + positions % block_size
