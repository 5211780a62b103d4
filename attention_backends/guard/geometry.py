"""Where a cache group keeps each position, and which positions a step reads."""

from typing import Any, NamedTuple

NULL_BLOCK = 0  # vLLM's placeholder in a block table. It is never granted.


class Location(NamedTuple):
    """Of one position, or of each in a tensor."""

    block_index: Any  # The column in the request's row of the block table.
    offset: Any  # The slot within that block.
    is_on_rank: Any  # Under context parallelism, whether this rank holds the position at all.


class Geometry(NamedTuple):
    block_size: int
    window: int = 0  # The positions that a query sees, its own included. 0 means all.
    chunk: int = 0  # With chunked local attention, a query sees only its own chunk of this many positions.
    cp_size: int = 1  # Decode context parallelism deals runs of `cp_interleave` positions to the ranks in turn.
    cp_rank: int = 0
    cp_interleave: int = 1
    state_blocks: int = 0  # The blocks that hold a request's running state: one, and for Mamba one for each draft.

    @property
    def is_recurrent(self) -> bool:
        """Such a group keeps a state in a block, and has no slots."""
        return self.state_blocks > 0

    @property
    def span(self) -> int:
        """The positions that one block index covers, on all ranks together."""
        return self.block_size * self.cp_size

    def first_read(self, first_written: int) -> int:
        """The first position that a step reads."""
        if self.chunk:
            return first_written - first_written % self.chunk
        if self.window:
            return max(first_written + 1 - self.window, 0)
        return 0

    def num_on_rank(self, num_positions: Any) -> Any:
        """How many of the first positions this rank holds. It takes a number or a tensor, and so has no `min`."""
        period = self.cp_interleave * self.cp_size
        into_run = num_positions % period - self.cp_rank * self.cp_interleave
        past_run = into_run - self.cp_interleave
        return num_positions // period * self.cp_interleave + into_run * (into_run > 0) - past_run * (past_run > 0)

    def locate(self, position: Any) -> Location:
        run = position // self.cp_interleave
        local_position = run // self.cp_size * self.cp_interleave + position % self.cp_interleave
        return Location(
            block_index=local_position // self.block_size,
            offset=local_position % self.block_size,
            is_on_rank=run % self.cp_size == self.cp_rank,
        )
