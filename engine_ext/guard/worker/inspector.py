"""One rank's copy of the records, on its device, and the batch check over them. Nothing here waits for the device."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

from attention_backends.guard import checksums as checksums_kernels
from attention_backends.guard import tags as tags_kernels
from attention_backends.guard.checksums.reference import pieces_of
from attention_backends.guard.tags import reference
from attention_backends.guard.tags.reference import CORRUPT, TILE, Geometry, Records, Step
from attention_backends.kernels.devices import kernels_of
from engine_ext.guard.messages import Load, Update

# It returns int64 [groups * requests, 3], on the device: each code, the first position written and the blocks read.
Inspection = Callable[[], torch.Tensor | None]


class Inspector:
    def __init__(
        self,
        groups: Mapping[int, Geometry],
        widths: Mapping[int, int],
        blocks: int,
        rows: int,
        device: torch.device,
        layers: Mapping[int, Sequence[torch.Tensor]] | None = None,
    ) -> None:
        """`widths` are those of the groups' block tables, and `rows` is the most requests that run at once.

        `layers` are each group's cache tensors, block first, for checksums. Only their addresses are kept.
        """
        self.groups, self.device = groups, device
        self.tag_kernels, self.checksum_kernels = (
            kernels_of(tags_kernels, device),
            kernels_of(checksums_kernels, device),
        )
        slots = max((geometry.block_size for geometry in groups.values() if not geometry.states), default=1)
        self.stamps = torch.zeros(blocks, slots, dtype=torch.int32, device=device)
        sealed = {
            group: [self.stamps[:, : groups[group].block_size], *views] for group, views in (layers or {}).items()
        }
        self.pieces = pieces_of(sealed).to(device) if sealed else None
        # The other records share a buffer, so that a step's changes take one copy and one scatter.
        sizes = [blocks, blocks]
        for group, geometry in groups.items():
            positions = 0 if geometry.states else widths[group] * geometry.span
            sizes += [rows * (widths[group] + 1), rows * (positions // TILE + 1)]
        self.tags = torch.zeros(sum(sizes), dtype=torch.int64, device=device)
        self.owners, self.checksums, *tables = self.tags.split(sizes)
        self.records = {
            group: Records(self.owners, self.stamps, self.checksums, expected.view(rows, -1), verified.view(rows, -1))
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
                self.checksums.index_fill_(0, async_tensor_h2d(load.blocks, self.device), 0)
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
            self.checksum_kernels.seal_or_verify(self.pieces, self.owners, self.checksums, work)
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
        grants, blocks = update.grants, self.owners.shape[0]
        at = [*grants, *[blocks + block for block in grants]]
        values = array("q", [*grants.values()])
        values.frombytes(bytes(8 * len(grants)))  # A grant also unseals.
        for request_id, group, first_block, tags in update.expectations:
            row, ((expected, width), (verified, tiles)) = rows[request_id], self._tables[group]
            start = expected + row * width + first_block
            at += range(start, start + len(tags) + 1)
            values += tags
            values.append(0)  # Hides what the row's previous request left there.
            if not first_block:
                at += range(verified + row * tiles, verified + (row + 1) * tiles)
                values.frombytes(bytes(8 * tiles))
        if not (at or update.full_blocks):
            return None
        message = array("q", at) + values
        message.extend(update.full_blocks)
        message.frombytes(bytes(8 * len(update.full_blocks)))
        sent = async_tensor_h2d(torch.frombuffer(message, dtype=torch.int64), self.device)
        offsets, changes, work = sent.split_with_sizes((len(at), len(at), 2 * len(update.full_blocks)))
        if at:
            self.tags.index_copy_(0, offsets, changes)
        return work if update.full_blocks else None

    def _trust(self, load: Load) -> None:
        """Stamp what a connector is to write, on its word."""
        positions = torch.arange(load.start, load.start + len(load.tokens))
        index, offset, held = reference.locate(self.groups[load.group], positions)
        blocks, tags = torch.from_numpy(load.blocks)[index], torch.from_numpy(load.tags)[index]
        slots = (blocks * self.stamps.shape[1] + offset)[held & (tags > 0)]
        stamps = reference.stamp_of(tags, positions, torch.from_numpy(load.tokens))[held & (tags > 0)]
        self.stamps.view(-1).index_copy_(0, async_tensor_h2d(slots, self.device), async_tensor_h2d(stamps, self.device))
