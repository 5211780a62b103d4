"""One rank's copy of the records, on its device, and the batch check over them. Nothing here waits for the device."""

import importlib
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

from attention_backends.guard.checksums.reference import pieces_of
from attention_backends.guard.tags import reference
from attention_backends.guard.tags.reference import CORRUPT, TILE, Geometry, Records, Step
from engine_ext.guard.messages import Load, Update

KERNELS = {"cpu": "cpu", "cuda": "cuda"}  # Each device's file in an operation's package.

# It returns int64 [groups * requests, 3], on the device: each code, the first position written and the pages read.
Inspection = Callable[[], torch.Tensor | None]


def kernels_of(operation: str, device: torch.device) -> Any:
    return importlib.import_module(f"attention_backends.guard.{operation}.{KERNELS[device.type]}")


class Inspector:
    def __init__(
        self,
        groups: Mapping[int, Geometry],
        widths: Mapping[int, int],
        pages: int,
        rows: int,
        device: torch.device,
        layers: Mapping[int, Sequence[torch.Tensor]] | None = None,
    ) -> None:
        """`widths` are those of the groups' block tables, and `rows` is the most requests that run at once.

        `layers` are each group's cache tensors, page first, for checksums. Only their addresses are kept.
        """
        self.groups, self.device = groups, device
        self.tag_kernels, self.checksum_kernels = kernels_of("tags", device), kernels_of("checksums", device)
        slots = max((geometry.block_size for geometry in groups.values() if not geometry.states), default=1)
        self.stamps = torch.zeros(pages, slots, dtype=torch.int32, device=device)
        sealed = {
            group: [self.stamps[:, : groups[group].block_size], *views] for group, views in (layers or {}).items()
        }
        self.pieces = pieces_of(sealed).to(device) if sealed else None
        # The other records share a buffer, so that a step's changes take one copy and one scatter.
        sizes = [pages, pages]
        for group, geometry in groups.items():
            positions = 0 if geometry.states else widths[group] * geometry.span
            sizes += [rows * (widths[group] + 1), rows * (positions // TILE + 1)]
        self.tags = torch.zeros(sum(sizes), dtype=torch.int64, device=device)
        self.owners, self.digests, *tables = self.tags.split(sizes)
        self.records = {
            group: Records(self.owners, self.stamps, self.digests, expected.view(rows, -1), verified.view(rows, -1))
            for group, expected, verified in zip(groups, tables[::2], tables[1::2], strict=True)
        }
        self._tables = {
            group: [(table.storage_offset(), table.shape[1]) for table in (records.expected, records.verified)]
            for group, records in self.records.items()
        }

    @property
    def nbytes(self) -> int:
        return self.tags.nbytes + self.stamps.nbytes

    def prepare(self, update: Update, rows: Mapping[str, int], steps: Mapping[int, Step]) -> Inspection:
        """Applies a step's changes, and returns its check, for after the forward pass. Without tokens, no `steps`."""
        work = self._apply(update, rows)
        for load in update.loads:
            self._trust(load)
            if update.loads_are_sync:
                self.digests.index_fill_(0, async_tensor_h2d(load.pages, self.device), 0)
        if update.copies:  # All at once, as vLLM copies the bytes: a copy of a copy gets what was there before.
            sources, targets, changes = async_tensor_h2d(np.array(update.copies).T.copy(), self.device)
            self.stamps.index_copy_(0, targets, self.stamps[sources] ^ changes.int()[:, None])

        verdicts, launches, copied = None, [], (sources, targets) if update.copies else None
        for i, (group, step) in enumerate(steps.items()):
            requests, geometry = step.rows.shape[0], self.groups[group]
            if verdicts is None:
                verdicts = torch.empty(len(steps) * requests, 3, dtype=torch.int64, device=self.device)
            part = verdicts if len(steps) == 1 else verdicts[i * requests : (i + 1) * requests]
            launches.append(self.tag_kernels.operands(self.records[group], geometry, step, part))
        return partial(self._inspect, launches, work, copied, verdicts)

    def _inspect(
        self,
        launches: list[tuple],
        work: torch.Tensor | None,
        copied: tuple[torch.Tensor, torch.Tensor] | None,
        verdicts: torch.Tensor | None,
    ) -> torch.Tensor | None:
        for launch in launches:
            if not launch[1].states:
                self.tag_kernels.stamp(*launch)
        if work is not None:  # After the stamps, which unseal what was written; before the check, which reports.
            self.checksum_kernels.attest(self.pieces, self.owners, self.digests, work)
            if copied:
                sources, targets = copied
                self.owners.index_copy_(
                    0, targets, self.owners[targets].where(self.owners[sources] != CORRUPT, CORRUPT)
                )
        for launch in launches:
            (self.tag_kernels.check_states if launch[1].states else self.tag_kernels.check)(*launch)
        return verdicts

    def _apply(self, update: Update, rows: Mapping[str, int]) -> torch.Tensor | None:
        """Scatters the new tags, and returns the work of the checksum kernel, which came in the same copy."""
        grants, pages = update.grants, self.owners.shape[0]
        at = [*grants, *[pages + page for page in grants]]
        values = array("q", [*grants.values()])
        values.frombytes(bytes(8 * len(grants)))  # A grant also unseals.
        for request_id, group, first_page, tags in update.expectations:
            row, ((expected, width), (verified, tiles)) = rows[request_id], self._tables[group]
            start = expected + row * width + first_page
            at += range(start, start + len(tags) + 1)
            values += tags
            values.append(0)  # Hides what the row's previous request left there.
            if not first_page:
                at += range(verified + row * tiles, verified + (row + 1) * tiles)
                values.frombytes(bytes(8 * tiles))
        if not (at or update.full_pages):
            return None
        message = array("q", at) + values
        message.extend(update.full_pages)
        message.frombytes(bytes(8 * len(update.full_pages)))
        sent = async_tensor_h2d(torch.frombuffer(message, dtype=torch.int64), self.device)
        offsets, changes, work = sent.split_with_sizes((len(at), len(at), 2 * len(update.full_pages)))
        if at:
            self.tags.index_copy_(0, offsets, changes)
        return work if update.full_pages else None

    def _trust(self, load: Load) -> None:
        """Stamp what a connector is to write, on its word."""
        positions = torch.arange(load.start, load.start + len(load.tokens))
        index, offset, held = reference.locate(self.groups[load.group], positions)
        pages, tags = torch.from_numpy(load.pages)[index], torch.from_numpy(load.tags)[index]
        slots = (pages * self.stamps.shape[1] + offset)[held & (tags > 0)]
        stamps = reference.stamp_of(tags, positions, torch.from_numpy(load.tokens))[held & (tags > 0)]
        self.stamps.view(-1).index_copy_(0, async_tensor_h2d(slots, self.device), async_tensor_h2d(stamps, self.device))
