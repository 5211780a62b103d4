"""Turns what a step's kernels wrote into a `Verdict`."""

import ctypes
from array import array
from collections.abc import Sequence

import torch

from attention_backends.guard.findings import BLOCKS_READ, CLEAN, CODE, FINDING_COLUMNS, FIRST_WRITTEN, decode
from attention_backends.guard.rules import Rule
from engine_ext.guard.messages import Verdict, Violation, name_of
from engine_ext.guard.worker.checkpoints import Stray
from engine_ext.guard.worker.inspector import Results

_CLEAN_BYTES = array("q", [CLEAN]).tobytes()


def _bytes_of(tensor: torch.Tensor) -> bytes:
    """After a step's other work, each call into numpy or torch costs more than all that is done with these."""
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


class PendingVerdict:
    """Starts the copies to the host when it is made. Only `read` waits for the device."""

    def __init__(
        self,
        step: int,
        rank: int,
        results: Results,
        groups: Sequence[int],
        request_ids: Sequence[str],
        strays: Sequence[Stray],
    ) -> None:
        """There is a finding for each of `request_ids` in the first of `groups`, then in the second, and so on."""
        self.step = step
        self.rank = rank
        self.groups = groups
        self.request_ids = request_ids
        self.strays = strays
        self.findings, self.changed = results
        self.copied = None
        if self.findings.is_cuda:
            self.findings = self.findings.to("cpu", non_blocking=True)
            self.changed = [tags.to("cpu", non_blocking=True) for tags in self.changed]
            self.copied = torch.cuda.Event(blocking=True)
            self.copied.record()

    def read(self) -> Verdict:
        if self.copied is not None:
            self.copied.synchronize()
        words = array("q", _bytes_of(self.findings))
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
        return Verdict(self.step, self.rank, blocks_read, violations, self._changed_tags())

    def _changed_tags(self) -> list[int]:
        changed_tags: list[int] = []
        for tags in self.changed:
            if _bytes_of(tags) != bytes(tags.nbytes):
                changed_tags += filter(None, tags.tolist())
        return changed_tags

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
