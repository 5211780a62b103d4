"""One rank's copy of the records, on its device, and the batch check over them. Nothing here waits for the device."""

import importlib
from collections.abc import Mapping

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

from attention_backends.kernels.tags import reference
from attention_backends.kernels.tags.reference import CLEAN, TILE, Geometry, Records, Step
from engine_ext.guard.messages import Copy, Expectation, Load, Update
from quant_methods.options import GUARD_OFF

KERNELS = {"cpu": "attention_backends.kernels.tags.cpu", "cuda": "attention_backends.kernels.tags.cuda"}


def _change(table: torch.Tensor, row: int, column: int, values: np.ndarray) -> np.ndarray:
    """Offsets into the table's buffer, above the values to put there."""
    at = table.storage_offset() + row * table.shape[1] + column
    return np.stack([np.arange(at, at + len(values)), values])


class Inspector:
    def __init__(
        self, groups: Mapping[int, Geometry], widths: Mapping[int, int], pages: int, rows: int, device: torch.device
    ) -> None:
        """`widths` are those of the groups' block tables, and `rows` is the most requests that run at once."""
        self.groups, self.device = groups, device
        self.kernels = importlib.import_module(KERNELS[device.type])
        slots = max((geometry.block_size for geometry in groups.values()), default=0)
        self.stamps = torch.zeros(pages, slots, dtype=torch.int32, device=device)
        # The other records share a buffer, so that a step's changes take one copy and one scatter.
        sizes = [pages]
        for group, geometry in groups.items():
            positions = widths[group] * geometry.block_size * geometry.cp_size
            sizes += [rows * (widths[group] + 1), rows * (positions // TILE + 1)]
        self.tags = torch.zeros(sum(sizes), dtype=torch.int64, device=device)
        owners, *tables = self.tags.split(sizes)
        self.records = {
            group: Records(owners, self.stamps, expected.view(rows, -1), verified.view(rows, -1))
            for group, expected, verified in zip(groups, tables[::2], tables[1::2], strict=True)
        }

    @property
    def nbytes(self) -> int:
        return self.tags.nbytes + self.stamps.nbytes

    def apply(self, update: Update, rows: Mapping[str, int]) -> None:
        if update.grants or update.expectations:
            changes = [np.array([list(update.grants), list(update.grants.values())], np.int64)]
            for request_id, group, first_page, tags in update.expectations:
                records, row = self.records[group], rows[request_id]
                # The closing 0 hides what the row's previous request left there.
                changes.append(_change(records.expected, row, first_page, np.append(tags, 0)))
                if first_page == 0:
                    changes.append(_change(records.verified, row, 0, np.zeros(records.verified.shape[1], np.int64)))
            self.tags.index_copy_(0, *async_tensor_h2d(np.concatenate(changes, 1), self.device))
        for fill in update.fills:
            if isinstance(fill, Copy):
                change = int(np.int64(fill.tag_change).astype(np.int32))
                self.stamps[fill.target] = self.stamps[fill.source] ^ change
            else:
                self._trust(fill)

    def _trust(self, load: Load) -> None:
        """Stamp what a connector is to write, on its word."""
        positions = torch.arange(load.start, load.start + len(load.tokens))
        index, offset, held = reference.locate(self.groups[load.group], positions)
        pages, tags = torch.from_numpy(load.pages)[index], torch.from_numpy(load.tags)[index]
        slots = (pages * self.stamps.shape[1] + offset)[held & (tags > 0)]
        stamps = reference.stamp_of(tags, positions, torch.from_numpy(load.tokens))[held & (tags > 0)]
        self.stamps.view(-1).index_copy_(0, async_tensor_h2d(slots, self.device), async_tensor_h2d(stamps, self.device))

    def inspect(self, steps: Mapping[int, Step], requests: int) -> torch.Tensor:
        """int64 [groups, requests, 2], on the device: each verdict's code, and the first position written."""
        verdicts = torch.empty(len(self.groups), requests, 2, dtype=torch.int64, device=self.device)
        for kernel in (self.kernels.stamp, self.kernels.check):
            for i, (group, geometry) in enumerate(self.groups.items()):
                kernel(self.records[group], geometry, steps[group], verdicts[i])
        return verdicts


def self_test(geometry: Geometry, device: torch.device) -> None:
    """Prefill two pages, first through the right block table and then through one that has them swapped."""
    inspector = Inspector({0: geometry}, {0: 2}, pages=3, rows=1, device=device)
    inspector.apply(Update(0, {1: 11, 2: 12}, [Expectation("test", 0, 0, np.array([11, 12]))]), {"test": 0})
    length = 2 * geometry.block_size * geometry.cp_size
    tokens = torch.arange(length, dtype=torch.int32)
    index, offset, held = reference.locate(geometry, tokens.long())
    slots = torch.where(held, (index + 1) * geometry.block_size + offset, -1)
    for table, sound in (([1, 2], True), ([2, 1], False)):
        bounds = torch.tensor([0, length], dtype=torch.int32)
        step = (torch.tensor([0]), bounds, bounds[1:], tokens, tokens[None], torch.tensor([table]).int(), slots)
        code = inspector.inspect({0: Step(*(tensor.to(device) for tensor in step))}, 1)[0, 0, 0]
        if (int(code) == CLEAN) != sound:
            raise RuntimeError(
                f"The cache guard failed its self-test on {device}: it "
                f"{'flagged a sound' if sound else 'passed a wrong'} block table. Check the device and reinstall "
                f"vllm-snug; to serve unguarded, pass {GUARD_OFF}."
            )
