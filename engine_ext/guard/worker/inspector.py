"""Launches a step's kernels over one rank's records. Nothing here waits for the device."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from attention_backends.guard import checksums, tags
from attention_backends.guard.checksums.layout import Contents, Layer, pieces_of
from attention_backends.guard.findings import FINDING_COLUMNS
from attention_backends.guard.geometry import Geometry
from attention_backends.guard.records import GroupInputs, Operands
from attention_backends.kernels.devices import kernels_of
from engine_ext.guard.messages import Update
from engine_ext.guard.worker.block_work import BlockWorker
from engine_ext.guard.worker.device_records import DeviceRecords


class _GroupStep(NamedTuple):
    """One cache group's arguments to the kernels."""

    operands: Operands
    contents: Any  # None without checksums.
    slots: Any


class Inspection(NamedTuple):
    """One step's kernels, ready to launch."""

    groups: list[_GroupStep]  # Empty in a step without tokens.
    findings: torch.Tensor  # int64 [groups * requests, FINDING_COLUMNS], which the kernels fill.


class Inspector:
    """A step calls `begin`, `prepare` and `run`, in that order."""

    def __init__(
        self,
        groups: Mapping[int, Geometry],
        table_widths: Mapping[int, int],
        num_blocks: int,
        num_rows: int,
        device: torch.device,
        layers: Mapping[int, Sequence[Layer]],
    ) -> None:
        """`num_rows` is the most requests that run at once.

        `layers` are those of each group that gets checksums. Only their addresses are kept.
        """
        self.groups = groups
        self.device = device
        self.records = DeviceRecords(groups, table_widths, num_blocks, num_rows, device, has_checksums=bool(layers))
        self.tag_kernels = kernels_of(tags, device)
        self.checksum_kernels = kernels_of(checksums, device)
        self._contents = {group: self._contents_of(group, layers[group]) for group in layers}
        self.block_worker = BlockWorker(groups, self.records, self.checksum_kernels, self._contents)
        self._changed: list[torch.Tensor] = []
        self._has_packed_layers = not all(layer.is_by_slot for group in layers.values() for layer in group)

    def _contents_of(self, group: int, layers: Sequence[Layer]) -> Any:
        contents = Contents(
            pieces=pieces_of(layers).to(self.device),
            owners=self.records.owners,
            lengths=self.records.lengths,
            checksums=self.records.checksums,
            sentinels=self.records.sentinels,
            num_layers=len(layers),
            block_size=self.groups[group].block_size,
        )
        return self.checksum_kernels.operand(contents)

    def begin(self, update: Update) -> None:
        """Call it before vLLM zeroes, copies or loads a block for this step."""
        self._changed = self.block_worker.run(update.before) if update.before else []

    def prepare(self, update: Update, rows: Mapping[str, int], group_inputs: Mapping[int, GroupInputs]) -> Inspection:
        """Applies the scheduler's changes. It does not read the cache, so it may run before the forward pass or after.

        `rows` is by request id, and `group_inputs` by cache group. A step without tokens has no `group_inputs`.
        """
        self.records.apply_tags(update, rows)
        self.records.apply_copies(update)

        num_requests = next(iter(group_inputs.values())).rows.shape[0] if group_inputs else 0
        findings = torch.empty(len(group_inputs) * num_requests, FINDING_COLUMNS, dtype=torch.int64, device=self.device)
        steps = []
        for nth, (group, inputs) in enumerate(group_inputs.items()):
            # With one group there is no slice, since making a view costs host time.
            own = findings if len(group_inputs) == 1 else findings[nth * num_requests : (nth + 1) * num_requests]
            operands = self.tag_kernels.operands(self.records.by_group[group], self.groups[group], inputs, own)
            steps.append(_GroupStep(operands, self._contents.get(group), GroupInputs(*operands.inputs).slots))
        return Inspection(steps, findings)

    def run(self, update: Update, inspection: Inspection) -> list[torch.Tensor]:
        """Call it after the forward pass. Returns the results of the step's `BlockWork`.

        All that the step wrote is noted before anything is compared, since a request may read what another has just
        written. The sentinels come last, so they also catch an overwrite that came in time to get into a checksum.
        """
        for operands, contents, slots in inspection.groups:
            if not operands.geometry.is_recurrent:
                self.tag_kernels.stamp(*operands)
            if contents is not None:
                if self._has_packed_layers:
                    self._forget_later_slots(torch.as_tensor(slots), operands.geometry.block_size)
                self.checksum_kernels.record(contents, slots)

        if update.after:
            self._changed += self.block_worker.run(update.after)

        for operands, contents, _ in inspection.groups:
            if operands.geometry.is_recurrent:
                self.tag_kernels.check_states(*operands)
            else:
                self.tag_kernels.check(*operands)
            if contents is not None:
                self.checksum_kernels.check_sentinels(contents, *operands)
        return self._changed

    def _forget_later_slots(self, slots: torch.Tensor, block_size: int) -> None:
        """A rejected draft may have filled a block. Its last checksum has all of a packed layer, which now changes."""
        lengths = self.records.lengths
        block_ids = (slots // block_size).clamp(0, len(lengths) - 1)  # Padding goes to the null block.
        lengths.scatter_reduce_(0, block_ids, slots % block_size, "amin")
