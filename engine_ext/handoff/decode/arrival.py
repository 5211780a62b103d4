"""Compares the checksums of the blocks that have arrived with those that the prefill pool has sent."""

import math
from dataclasses import dataclass, field

import numpy as np

from engine_ext.handoff.checksums import LaneChecksums


@dataclass
class Arrival:
    """A handoff that a decode pool awaits."""

    num_blocks: list[int]  # Of the whole prompt, in each cache group.
    # The prefill pool's checksums by lane, as [copies, blocks]. Under a window, only the prompt's last blocks have any.
    expected: dict[str, np.ndarray]
    received: list[LaneChecksums] = field(default_factory=list)  # What this pool's ranks have reported so far.
    deadline: float = math.inf  # After this the read counts as stalled. It is set when the read is ordered.

    def first_fault(self, tp_size: int) -> str | None:
        """A sentence that says what is wrong, or None if every rank has received what was sent."""
        reporting_ranks = {checksums.tp_rank for checksums in self.received}
        for rank in range(tp_size):
            if rank not in reporting_ranks:
                return f"Rank {rank} gave no checksums of the blocks that it received."
        for checksums in self.received:
            block_index = self._first_changed_block(checksums)
            if block_index is not None:
                place = f"on rank {checksums.tp_rank} in group {checksums.group_id}"
                return f"Block {block_index} of the prompt arrived changed, {place}."
        return None

    def _first_changed_block(self, checksums: LaneChecksums) -> int | None:
        """The index of the first block whose checksum is not that of any copy in the prefill pool."""
        # The expected checksums end where the prompt does, so negative indices find them with or without a window.
        indices_from_end = np.array(checksums.block_indices, int) - self.num_blocks[checksums.group_id]
        copies = self.expected[checksums.lane][:, indices_from_end]
        is_unchanged = (copies == checksums.values).any(axis=0)
        if is_unchanged.all():
            return None
        return checksums.block_indices[is_unchanged.argmin()]

    def count_received_blocks(self) -> int:
        """Each block of each cache group counts once, however many lanes and ranks have reported it."""
        blocks: set[tuple[int, int]] = set()
        for checksums in self.received:
            blocks.update((checksums.group_id, block_index) for block_index in checksums.block_indices)
        return len(blocks)
