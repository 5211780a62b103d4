"""Turns what a step's kernels wrote into a `Verdict`."""

from array import array
from collections.abc import Sequence
from typing import Any

import torch

from attention_backends.guard.findings import BLOCKS_READ, CLEAN, CODE, FINDING_COLUMNS, FIRST_WRITTEN, decode
from attention_backends.guard.records import NO_TAG
from attention_backends.guard.rules import Rule
from engine_ext.guard.messages import Verdict, Violation, name_of
from engine_ext.guard.worker.checkpoints import Stray

_CLEAN_BYTES = array("q", [CLEAN]).tobytes()


class PendingVerdict:
    """All that can be is done when it is made: after a forward pass on the CPU, each call into torch is slow."""

    def __init__(
        self,
        step: int,
        rank: int,
        findings: torch.Tensor,
        groups: Sequence[int],
        request_ids: Sequence[str],
        strays: Sequence[Stray],
    ) -> None:
        """`findings` gets one for each of `request_ids` in the first of `groups`, then in the second, and so on."""
        self.step = step
        self.rank = rank
        self.groups = groups
        self.request_ids = request_ids
        self.strays = strays
        self._on_device = findings if findings.is_cuda else None
        self._findings: Any = None if findings.is_cuda else findings.numpy()
        self._changed: Sequence[torch.Tensor] = ()
        self._copied: torch.cuda.Event | None = None

    def start_copy(self, changed: Sequence[torch.Tensor]) -> None:
        """Call it once the kernels have been launched. `changed` is from `Inspector.run`."""
        self._changed = changed
        if self._on_device is not None:
            self._findings = self._on_device.to("cpu", non_blocking=True).numpy()
            self._changed = [tags.to("cpu", non_blocking=True) for tags in changed]
            self._copied = torch.cuda.Event(blocking=True)
            self._copied.record()

    def read(self) -> Verdict:
        """Only this waits for the device."""
        if self._copied is not None:
            self._copied.synchronize()
        words = array("q", self._findings.tobytes())
        codes = words[CODE::FINDING_COLUMNS]
        blocks_read = sum(words[BLOCKS_READ::FINDING_COLUMNS])

        violations = []
        if self.strays or codes.tobytes() != _CLEAN_BYTES * len(codes):
            first_written = words[FIRST_WRITTEN::FINDING_COLUMNS]
            for index, code in enumerate(codes):
                if code != CLEAN:
                    violations.append(self._violation_of_code(index, code, first_written[index]))
            for stray in self.strays:
                violations.append(self._violation_of_stray(stray, first_written[stray.request]))
        changed_tags: list[int] = []
        for tags in map(torch.Tensor.numpy, self._changed):
            changed_tags += tags[tags != NO_TAG].tolist()
        return Verdict(self.step, self.rank, blocks_read, violations, changed_tags)

    def _violation_of_code(self, index: int, code: int, first_written: int) -> Violation:
        position, rule, block_id = decode(code)
        nth_group, request = divmod(index, len(self.request_ids))
        request_id = self.request_ids[request]
        return Violation(
            request_id, self.rank, name_of(rule), self.groups[nth_group], block_id, position, first_written
        )

    def _violation_of_stray(self, stray: Stray, first_written: int) -> Violation:
        request_id = self.request_ids[stray.request]
        rule = name_of(Rule.OWNER)
        return Violation(request_id, self.rank, rule, stray.group, stray.block_id, first_written, first_written)
