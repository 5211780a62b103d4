"""Which full blocks a step's checksums cover: those just filled, those of a prefix hit, and the scrub's next few."""

import math
from array import array
from collections.abc import Sequence
from time import monotonic

import numpy as np

NOT_FULL = -1

# The scrub reads at most this many bytes for each second of steps: about 0.2% of what a core or a GPU can read.
SCRUB_RATES = {"cpu": 16e6, "cuda": 4e9}


def count_checksummed(full_blocks: Sequence[int]) -> int:
    """Of what `Seals.close_step` returns. The kernel skips a block that is no longer full."""
    labels = full_blocks[len(full_blocks) // 2 :]
    return len(labels) - labels.count(NOT_FULL)


class Seals:
    def __init__(self, num_blocks: int, scrub_seconds: float, blocks_per_second: float) -> None:
        self.labels = array("q", [NOT_FULL]) * num_blocks  # A full block's hash and group, until it is granted again.
        self.holders = array("i", [0]) * num_blocks  # The requests that hold it as a full block.
        self.due = array("q")
        self._labels, self._holders = np.asarray(self.labels), np.asarray(self.holders)

        # The scrub sweeps the pool by block number at an even pace, so it reaches a shared block once in a pass.
        self._scrub_seconds, self._blocks_per_second = scrub_seconds, blocks_per_second
        self._interval = min(scrub_seconds / 100, 0.1)  # Quick steps share a turn, which saves them host time.
        self._swept, self._behind = 0, np.empty(0, np.int64)
        self._then, self._elapsed = monotonic(), 0.0
        self.last_scrub_seconds = 0.0

    def hold(self, blocks: array, change: int) -> None:
        np.add.at(self._holders, blocks, np.int32(change))

    def forget(self) -> None:
        """No block is worth reading now, and after a sleep none is even mapped."""
        self._labels.fill(NOT_FULL)

    def close_step(self, was_idle: bool) -> array:
        """Labels are looked up only now, so that a block that has been granted again is skipped."""
        now, due, labels = monotonic(), self.due, self.labels
        if was_idle:
            self._then = now
        self.due = array("q")
        if now - self._then < self._interval:
            due.fromlist([labels[block] for block in due])
        else:
            due.frombytes(self._scrub(now - self._then).tobytes())
            due.frombytes(self._labels.take(due).tobytes())
            self._then = now
        return due

    def _scrub(self, seconds: float) -> np.ndarray:
        self._elapsed += seconds
        total, behind = len(self.holders), self._behind
        if not len(behind):
            end = math.ceil(total * min(self._elapsed / self._scrub_seconds, 1))
            behind, self._swept = self._holders[self._swept : end].nonzero()[0] + self._swept, end
        allowed = int(seconds * self._blocks_per_second) or 1
        self._behind = behind[allowed:]
        if self._swept == total and len(behind) <= allowed:
            self.last_scrub_seconds, self._elapsed, self._swept = self._elapsed, 0.0, 0
        return behind[:allowed]
