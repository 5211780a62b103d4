"""One rank's records on its device, and how an `Update` changes them. Nothing here waits for the device."""

from array import array
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

from attention_backends.guard.checksums.layout import Work
from attention_backends.guard.findings import MAX_POSITIONS
from attention_backends.guard.geometry import Geometry
from attention_backends.guard.records import CHECK_TILE, NO_TAG, UNSEALED, Records, stamp_of
from engine_ext.guard.messages import Load, Update

_ZERO = array("q", [0])


class Copies(NamedTuple):
    """A step's copies-on-write, as block ids on the device."""

    sources: torch.Tensor
    targets: torch.Tensor


class _Table(NamedTuple):
    """Where a table by row lies in the buffer. These are plain numbers, since asking torch is slow."""

    start: int
    width: int

    def row_start(self, row: int) -> int:
        return self.start + row * self.width


class DeviceRecords:
    """All the int64 records share one buffer, so that a step's changes take one copy to the device and one scatter.

    The buffer holds `owners`, then `checksums`, and then each group's `expected` and `tile_sums`.
    """

    def __init__(
        self,
        groups: Mapping[int, Geometry],
        table_widths: Mapping[int, int],
        num_blocks: int,
        num_rows: int,
        device: torch.device,
    ) -> None:
        self._groups = groups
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

        block_sizes = [geometry.block_size for geometry in groups.values() if not geometry.is_recurrent]
        self.stamps = torch.zeros(num_blocks, max(block_sizes, default=1), dtype=torch.int32, device=device)
        self.owners = self._buffer[:num_blocks]
        self.checksums = self._buffer[num_blocks : 2 * num_blocks]
        self.by_group: dict[int, Records] = {}
        for group in groups:
            expected = self._view(self._expected[group], num_rows)
            tile_sums = self._view(self._tile_sums[group], num_rows)
            self.by_group[group] = Records(self.owners, self.stamps, self.checksums, expected, tile_sums)

    def _view(self, table: _Table, num_rows: int) -> torch.Tensor:
        return self._buffer[table.start : table.row_start(num_rows)].view(num_rows, table.width)

    @property
    def nbytes(self) -> int:
        return self._buffer.nbytes + self.stamps.nbytes

    def apply_tags(self, update: Update, rows: Mapping[str, int]) -> Work | None:
        """Writes the step's grants and expectations. Returns the checksum kernel's work, sent in the same copy."""
        indices, values = self._changes(update, rows)
        num_changes = len(indices)
        num_due = len(update.due_blocks)
        if not (num_changes or num_due):
            return None

        # The message is the indices, their values, and then each field of `Work`, of which the last two are zeros.
        message = array("q", indices) + values + update.due_blocks + update.due_labels + _ZERO * (2 * num_due)
        sizes = [num_changes, num_changes] + [num_due] * len(Work._fields)
        sent = async_tensor_h2d(torch.frombuffer(message, dtype=torch.int64), self._device)
        sent_indices, sent_values, *work = sent.split_with_sizes(sizes)
        if num_changes:
            self._buffer.index_copy_(0, sent_indices, sent_values)
        return Work(*work) if num_due else None

    def _changes(self, update: Update, rows: Mapping[str, int]) -> tuple[list[int], array]:
        """The indices in the buffer that change, and their new values."""
        # A grant gives a block its owner, and unseals it.
        indices = list(update.grants)
        values = array("q", update.grants.values())
        indices += [self._num_blocks + block_id for block_id in update.grants]
        values += array("q", [UNSEALED]) * len(update.grants)

        for request_id, group, first_index, expected_tags in update.expectations:
            row = rows[request_id]
            start = self._expected[group].row_start(row) + first_index
            indices += range(start, start + len(expected_tags) + 1)
            values += expected_tags
            values.append(NO_TAG)  # It hides what the row's previous request left there.
            if first_index == 0:  # The row may have a new request, for which nothing has passed yet.
                tile_sums = self._tile_sums[group]
                indices += range(tile_sums.row_start(row), tile_sums.row_start(row + 1))
                values += _ZERO * tile_sums.width
        return indices, values

    def apply_loads(self, update: Update) -> None:
        for load in update.loads:
            self._stamp_on_trust(load)
            if update.loads_are_sync:
                self.checksums.index_fill_(0, async_tensor_h2d(load.block_ids, self._device), UNSEALED)

    def _stamp_on_trust(self, load: Load) -> None:
        """A connector writes without a slot mapping, so its slots are stamped on its word."""
        positions = torch.arange(load.start, load.end)
        block_indices, offsets, is_on_rank = self._groups[load.group].locate(positions)
        block_ids = torch.from_numpy(load.block_ids)[block_indices]
        expected_tags = torch.from_numpy(load.expected_tags)[block_indices]
        is_written = is_on_rank & (expected_tags > 0)  # Neither the null block nor a false hit.

        indices = (block_ids * self.stamps.shape[1] + offsets)[is_written]
        stamps = stamp_of(expected_tags, positions, torch.from_numpy(load.tokens))[is_written]
        sent_indices = async_tensor_h2d(indices, self._device)
        self.stamps.view(-1).index_copy_(0, sent_indices, async_tensor_h2d(stamps, self._device))

    def apply_copies(self, update: Update) -> Copies | None:
        """Copies stamps all at once, as vLLM copies the bytes: a copy of a copy gets what was there before."""
        if not update.copies:
            return None
        sources, targets, tag_changes = async_tensor_h2d(np.array(update.copies).T.copy(), self._device)
        self.stamps.index_copy_(0, targets, self.stamps[sources] ^ tag_changes.int()[:, None])
        return Copies(sources, targets)
