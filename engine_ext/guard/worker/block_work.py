"""Carries out a `BlockWork`: takes in the blocks that a connector has loaded, and audits whole ones."""

from array import array
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

from attention_backends.guard.geometry import Geometry
from attention_backends.guard.records import NO_TAG
from engine_ext.guard.messages import NO_STORE_SLOT, Audit, BlockWork, Load
from engine_ext.guard.worker.device_records import DeviceRecords, send


class BlockWorker:
    """Nothing here waits for the device."""

    def __init__(
        self, groups: Mapping[int, Geometry], records: DeviceRecords, kernels: ModuleType, contents: Mapping[int, Any]
    ) -> None:
        """`contents` is the operand of `kernels`, for each group that has checksums."""
        self._groups = groups
        self._records = records
        self.kernels = kernels
        self._contents = contents
        self._device = records.owners.device
        self._offsets = torch.arange(records.stamps.shape[1], device=self._device)
        # By slot of this engine's own store: the sum of the checksums of the block that went there.
        self._stored_sums = records.owners.new_zeros(0)
        self.gets_its_own_bytes_back = True

    def run(self, work: BlockWork) -> list[torch.Tensor]:
        """Each result has an entry for some blocks: the block's tag if its bytes have changed, and otherwise NO_TAG."""
        changed = []
        for load in work.loads:
            changed += self._take_in(load)
        if work.stores and self._contents:
            self._note_stores(work.stores)
        for group, audit in work.audits.items():
            if group in self._contents:  # A pipeline stage may have no layer of a group.
                changed.append(self._audit(group, audit))
        return changed

    def _take_in(self, load: Load) -> list[torch.Tensor]:
        """Stamps the loaded slots and sums them. A block from the store is then compared with what went there."""
        group, *columns = load
        block_ids, tags, num_positions, store_slots = async_tensor_h2d(np.stack(columns), self._device)
        geometry = self._groups[group]
        is_loaded = self._offsets < geometry.num_on_rank(num_positions)[:, None]
        stamps = self._records.stamps
        stamps.index_copy_(0, block_ids, torch.where(is_loaded, tags.int()[:, None], stamps[block_ids]))
        if group not in self._contents:
            return []

        slots = torch.where(is_loaded, block_ids[:, None] * geometry.block_size + self._offsets, -1)
        self.kernels.record(self._contents[group], slots.flatten())
        if load.store_slots.max() == NO_STORE_SLOT or not self.gets_its_own_bytes_back:
            return []
        has_changed = (store_slots != NO_STORE_SLOT) & (self._sums_of(block_ids) != self._stored_sums[store_slots])
        return [torch.where(has_changed, tags, NO_TAG)]

    def _note_stores(self, stores: Mapping[int, int]) -> None:
        num_slots = max(stores) + 1
        if num_slots > len(self._stored_sums):
            self._stored_sums = torch.cat([self._stored_sums, self._stored_sums.new_zeros(num_slots)])
        store_slots, block_ids = send(array("q", [*stores, *stores.values()]), self._device).chunk(2)
        self._stored_sums.index_copy_(0, store_slots, self._sums_of(block_ids))

    def _sums_of(self, block_ids: torch.Tensor) -> torch.Tensor:
        """One word for each block. The odd weights keep a change in any one slot, and make the slots' order count."""
        is_written = self._offsets < self._records.lengths[block_ids][:, None]
        return (self._records.checksums[block_ids] * (2 * self._offsets + 1) * is_written).sum(1)

    def _audit(self, group: int, audit: Audit) -> torch.Tensor:
        none_changed = array("q", [NO_TAG]) * len(audit.tags)
        block_ids, tags, changed = send(audit.block_ids + audit.tags + none_changed, self._device).chunk(3)
        self.kernels.verify(self._contents[group], block_ids, tags, changed)
        return changed
