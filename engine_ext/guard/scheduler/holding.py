"""What the ledger knows of one request's blocks."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from attention_backends.guard.records import as_false_hit
from engine_ext.guard.messages import int64_array


class FalseHash(NamedTuple):
    """An entry of vLLM's prefix cache that gave a false hit."""

    block_hash: bytes
    block_id: int


class CopySource(NamedTuple):
    """The shared block that a request left in a copy-on-write."""

    block_index: int
    tag: int


class SavedState(NamedTuple):
    """A Mamba state that a request has left in a block for later prefix hits."""

    end: int  # It sums up the positions before this one.
    tag: int


@dataclass(slots=True, eq=False)
class Holding:
    """One request's blocks in one cache group, from its admission until it lets them go."""

    request_id: str
    group: int

    # By block index. A tag is the one that the block had when the request got it; the null block has NO_TAG.
    block_ids: array = field(default_factory=int64_array)
    tags: array = field(default_factory=int64_array)

    # Each of these counts blocks from the request's first.
    num_sent: int = 0  # The workers know their tags.
    num_released: int = 0  # A window has left them behind.
    num_inherited: int = 0  # A prefix hit gave them.

    needs_audit: bool = True  # False once no later step can add to what the request returns from these blocks.
    last_audit: int = -1  # The last step that audits any of them.
    first_output: int | None = None  # The request's output tokens when it began to run on these blocks.

    # The ids of the requests that computed the blocks that this one got from a prefix hit, and from a store.
    hit_writers: set[str | None] = field(default_factory=set)
    store_writers: set[str | None] = field(default_factory=set)

    false_hits: set[int] = field(default_factory=set)  # Block indices.
    false_hashes: list[FalseHash] = field(default_factory=list)
    copy_source: CopySource | None = None
    saved_states: list[SavedState] = field(default_factory=list)

    def expected_tags(self, first_index: int) -> array:
        """The request's entries of `Records.expected`, from this block index on."""
        expected = self.tags[first_index:]
        for block_index in self.false_hits:
            if block_index >= first_index:
                expected[block_index - first_index] = as_false_hit(self.tags[block_index])
        return expected
