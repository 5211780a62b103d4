"""Launches a step's kernels over one rank's records. Nothing here waits for the device."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from attention_backends.guard import checksums, tags
from attention_backends.guard.checksums.layout import Work, pieces_of
from attention_backends.guard.findings import FINDING_COLUMNS
from attention_backends.guard.geometry import Geometry
from attention_backends.guard.records import CORRUPT, GroupInputs, Operands
from attention_backends.kernels.devices import kernels_of
from engine_ext.guard.messages import Update
from engine_ext.guard.worker.device_records import Copies, DeviceRecords


class Inspection(NamedTuple):
    """One step's kernels, ready to launch."""

    operands: list[Operands]  # One for each cache group, or none in a step without tokens.
    work: Work | None
    copies: Copies | None
    findings: torch.Tensor | None  # int64 [groups * requests, FINDING_COLUMNS], which the kernels fill.


class Inspector:
    def __init__(
        self,
        groups: Mapping[int, Geometry],
        table_widths: Mapping[int, int],
        num_blocks: int,
        num_rows: int,
        device: torch.device,
        layers: Mapping[int, Sequence[torch.Tensor]] | None = None,
    ) -> None:
        """`num_rows` is the most requests that run at once.

        `layers` has the cache tensors, block first, of each group that gets checksums. Only their addresses are kept.
        """
        self.groups = groups
        self.device = device
        self.records = DeviceRecords(groups, table_widths, num_blocks, num_rows, device)
        self.tag_kernels = kernels_of(tags, device)
        self.checksum_kernels = kernels_of(checksums, device)
        self.pieces = self._pieces(layers) if layers else None

    def _pieces(self, layers: Mapping[int, Sequence[torch.Tensor]]) -> torch.Tensor:
        covered = {}
        for group, views in layers.items():
            stamps = self.records.stamps[:, : self.groups[group].block_size]
            covered[group] = [stamps, *views]
        return pieces_of(covered).to(self.device)

    def prepare(self, update: Update, rows: Mapping[str, int], group_inputs: Mapping[int, GroupInputs]) -> Inspection:
        """Applies the scheduler's changes. It does not read the cache, so it may run before the forward pass.

        `rows` is by request id, and `group_inputs` by cache group. A step without tokens has no `group_inputs`.
        """
        work = self.records.apply_tags(update, rows)
        self.records.apply_loads(update)
        copies = self.records.apply_copies(update)
        if not group_inputs:
            return Inspection([], work, copies, findings=None)

        num_requests = next(iter(group_inputs.values())).rows.shape[0]
        findings = torch.empty(len(group_inputs) * num_requests, FINDING_COLUMNS, dtype=torch.int64, device=self.device)
        # With one group there is no split, since making a view costs host time.
        findings_by_group = [findings] if len(group_inputs) == 1 else findings.split(num_requests)
        operands = []
        for (group, inputs), group_findings in zip(group_inputs.items(), findings_by_group, strict=True):
            records = self.records.by_group[group]
            operands.append(self.tag_kernels.operands(records, self.groups[group], inputs, group_findings))
        return Inspection(operands, work, copies, findings)

    def run(self, inspection: Inspection) -> torch.Tensor | None:
        """Call it after the forward pass. Returns the findings, on the device.

        The order matters. Stamping unseals what was written, so it comes before the checksums. Those mark a changed
        block as corrupt, so they come before the check, which reports.
        """
        for operands in inspection.operands:
            if not operands.geometry.is_recurrent:
                self.tag_kernels.stamp(*operands)

        if inspection.work is not None:
            self.checksum_kernels.seal_or_verify(
                self.pieces, self.records.owners, self.records.checksums, inspection.work
            )
            if inspection.copies is not None:
                self._mark_copies_of_corrupt_blocks(inspection.copies)

        for operands in inspection.operands:
            if operands.geometry.is_recurrent:
                self.tag_kernels.check_states(*operands)
            else:
                self.tag_kernels.check(*operands)
        return inspection.findings

    def _mark_copies_of_corrupt_blocks(self, copies: Copies) -> None:
        owners = self.records.owners
        target_owners = owners[copies.targets].where(owners[copies.sources] != CORRUPT, CORRUPT)
        owners.index_copy_(0, copies.targets, target_owners)
