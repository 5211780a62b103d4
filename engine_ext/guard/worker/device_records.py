"""One rank's records on its device, and how an `Update` changes them. Nothing here waits for the device."""

from array import array
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

from attention_backends.guard.findings import MAX_POSITIONS
from attention_backends.guard.geometry import Geometry
from attention_backends.guard.records import CHECK_TILE, NO_TAG, Records
from engine_ext.guard.messages import Update


class _Table(NamedTuple):
    """Where a table by row lies in the buffer. These are plain numbers, since asking torch is slow."""

    start: int
    width: int

    def row_start(self, row: int) -> int:
        return self.start + row * self.width


def _slots_in_a_block(groups: Mapping[int, Geometry]) -> int:
    return max((geometry.block_size for geometry in groups.values() if not geometry.is_recurrent), default=1)


def bytes_per_block(groups: Mapping[int, Geometry], has_checksums: bool) -> int:
    """A block has an owner and a length. Each slot has a stamp, and perhaps a checksum and a sentinel."""
    bytes_per_slot = 4 + (8 + 4 if has_checksums else 0)
    return 8 + 8 + bytes_per_slot * _slots_in_a_block(groups)


class DeviceRecords:
    """All the int64 records share one buffer, so that a step's changes take one copy to the device and one scatter.

    The buffer holds `owners`, then `lengths`, and then each group's `expected` and `tile_sums`.
    """

    def __init__(
        self,
        groups: Mapping[int, Geometry],
        table_widths: Mapping[int, int],
        num_blocks: int,
        num_rows: int,
        device: torch.device,
        has_checksums: bool,
    ) -> None:
        self._num_blocks = num_blocks
        self._device = device

        size = 2 * num_blocks
        self._expected: dict[int, _Table] = {}
        self._tile_sums: dict[int, _Table] = {}
        for group, geometry in groups.items():
            num_positions = 0 if geometry.is_recurrent else table_widths[group] * geometry.span
            assert num_positions < MAX_POSITIONS
            self._expected[group] = _Table(size, table_widths[group] + 1)  # The last entry is always NO_TAG.
            size += num_rows * self._expected[group].width
            self._tile_sums[group] = _Table(size, num_positions // CHECK_TILE + 1)
            size += num_rows * self._tile_sums[group].width
        self._buffer = torch.zeros(size, dtype=torch.int64, device=device)

        self.stamps = torch.zeros(num_blocks, _slots_in_a_block(groups), dtype=torch.int32, device=device)
        self.owners = self._buffer[:num_blocks]
        self.lengths = self._buffer[num_blocks : 2 * num_blocks]
        sums_shape = (num_blocks, self.stamps.shape[1] if has_checksums else 0)
        self.checksums = torch.zeros(sums_shape, dtype=torch.int64, device=device)
        self.sentinels = torch.zeros(sums_shape, dtype=torch.int32, device=device)
        self.by_group: dict[int, Records] = {}
        for group in groups:
            expected = self._view(self._expected[group], num_rows)
            tile_sums = self._view(self._tile_sums[group], num_rows)
            self.by_group[group] = Records(self.owners, self.stamps, self.lengths, expected, tile_sums)

    def _view(self, table: _Table, num_rows: int) -> torch.Tensor:
        return self._buffer[table.start : table.row_start(num_rows)].view(num_rows, table.width)

    @property
    def nbytes(self) -> int:
        return self._buffer.nbytes + self.stamps.nbytes + self.checksums.nbytes + self.sentinels.nbytes

    def apply_tags(self, update: Update, rows: Mapping[str, int]) -> None:
        """Writes the step's grants and expectations."""
        if not (update.grants or update.expectations):
            return
        # A grant gives a block its owner, and empties it.
        indices = [*update.grants, *[self._num_blocks + block_id for block_id in update.grants]]
        values = [*update.grants.values(), *[0] * len(update.grants)]

        for request_id, group, first_index, expected_tags in update.expectations:
            row = rows[request_id]
            start = self._expected[group].row_start(row) + first_index
            indices += range(start, start + len(expected_tags) + 1)
            values += expected_tags
            values.append(NO_TAG)  # It hides what the row's previous request left there.
            if first_index == 0:  # The row may have a new request, for which nothing has passed yet.
                tile_sums = self._tile_sums[group]
                indices += range(tile_sums.row_start(row), tile_sums.row_start(row + 1))
                values += [0] * tile_sums.width

        sent_indices, sent_values = send(array("q", indices + values), self._device).chunk(2)
        self._buffer.index_copy_(0, sent_indices, sent_values)

    def apply_copies(self, update: Update) -> None:
        """Copies the records all at once, as vLLM copies the bytes: a copy of a copy gets what was there before."""
        if not update.copies:
            return
        sources, targets, tag_changes = async_tensor_h2d(np.array(update.copies).T.copy(), self._device)
        self.stamps.index_copy_(0, targets, self.stamps[sources] ^ tag_changes.int()[:, None])
        for by_block in (self.lengths, self.checksums, self.sentinels):
            by_block.index_copy_(0, targets, by_block[sources])


def send(numbers: array, device: torch.device) -> torch.Tensor:
    """Starts one copy of these int64 to the device."""
    return async_tensor_h2d(torch.frombuffer(numbers, dtype=torch.int64), device)
