"""Which full blocks a step seals or verifies: those just filled, those of a prefix hit, and the scrub's next few."""

import math
from array import array
from collections.abc import Iterable
from time import monotonic

import numpy as np

from attention_backends.guard.checksums.layout import NOT_FULL
from engine_ext.guard.messages import int64_array

# The scrub reads at most this many bytes for each second of steps: about 0.2% of what a core or a GPU can read.
SCRUB_RATES = {"cpu": 16e6, "cuda": 4e9}

# The scrub moves on in turns. Quick steps share one, which saves them host time.
_TURNS_IN_A_PASS = 100
_LONGEST_TURN_SECONDS = 0.1


class Seals:
    def __init__(self, num_blocks: int, scrub_seconds: float, blocks_per_second: float) -> None:
        # By block id. An `array` is quickest for one block, and numpy's view of the same memory for many.
        self.labels = array("q", [NOT_FULL]) * num_blocks  # A full block's label, until it is granted again.
        self.holders = array("i", [0]) * num_blocks  # How many requests hold it as a full block.
        self._labels_view = np.asarray(self.labels)
        self._holders_view = np.asarray(self.holders)

        self._due = int64_array()
        self.scrub = Scrub(self._holders_view, scrub_seconds, blocks_per_second)
        self._turn_seconds = min(scrub_seconds / _TURNS_IN_A_PASS, _LONGEST_TURN_SECONDS)
        self._last_turn = monotonic()

    def mark_full(self, block_id: int, label: int) -> None:
        self.labels[block_id] = label
        self._due.append(block_id)

    def mark_not_full(self, block_id: int) -> None:
        self.labels[block_id] = NOT_FULL

    def mark_none_full(self) -> None:
        """After the prefix cache is reset, no block is worth reading. After a sleep, none is even mapped."""
        self._labels_view.fill(NOT_FULL)

    def make_due(self, block_ids: Iterable[int]) -> None:
        self._due.extend(block_ids)

    def add_holder(self, block_ids: array) -> None:
        np.add.at(self._holders_view, block_ids, np.int32(1))

    def remove_holder(self, block_ids: array) -> None:
        np.add.at(self._holders_view, block_ids, np.int32(-1))

    def close_step(self, was_idle: bool) -> tuple[array, array]:
        """The ids of the blocks that are due, and their labels.

        Labels are looked up only now, so that the kernel skips a block that has been granted again.
        """
        block_ids = self._due
        self._due = int64_array()
        now = monotonic()
        if was_idle:  # Idle time does not count towards a pass.
            self._last_turn = now
        if now - self._last_turn < self._turn_seconds:
            return block_ids, array("q", [self.labels[block_id] for block_id in block_ids])

        block_ids.frombytes(self.scrub.advance(now - self._last_turn).tobytes())
        self._last_turn = now
        return block_ids, array("q", self._labels_view.take(block_ids).tobytes())


class Scrub:
    """Sweeps the cache by block id at an even pace, so that a pass reaches each held block once, however shared."""

    def __init__(self, holders: np.ndarray, pass_seconds: float, blocks_per_second: float) -> None:
        self._holders = holders
        self._pass_seconds = pass_seconds
        self._blocks_per_second = blocks_per_second
        self._elapsed_seconds = 0.0
        self._num_swept = 0
        self._backlog = np.empty(0, np.int64)  # Swept, but held back by the cap on the rate.
        self.last_pass_seconds = 0.0

    def advance(self, seconds: float) -> np.ndarray:
        """The ids of the blocks to verify, after this much more time in steps."""
        self._elapsed_seconds += seconds
        num_blocks = len(self._holders)
        if len(self._backlog) == 0:
            end = math.ceil(num_blocks * min(self._elapsed_seconds / self._pass_seconds, 1))
            (held,) = self._holders[self._num_swept : end].nonzero()
            self._backlog = held + self._num_swept
            self._num_swept = end

        num_allowed = max(int(seconds * self._blocks_per_second), 1)
        block_ids = self._backlog[:num_allowed]
        self._backlog = self._backlog[num_allowed:]
        if self._num_swept == num_blocks and len(self._backlog) == 0:
            self.last_pass_seconds = self._elapsed_seconds
            self._elapsed_seconds = 0.0
            self._num_swept = 0
        return block_ids
