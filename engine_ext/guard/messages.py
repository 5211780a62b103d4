"""What the scheduler, the workers and the front end tell each other. None is text, but a `Load` has token ids."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from vllm.outputs import RequestError

from attention_backends.guard.tags.reference import Rule

UPDATE_ATTRIBUTE = "snug_update"  # On a SchedulerOutput. vLLM's warm-up steps have none.

STOP_REASON = "snug_cache_guard"
BLOCK_FAILED = RequestError(
    code=STOP_REASON,
    message="The cache guard stopped this request, because a cache page failed its check. It is safe to retry.",
    retryable=True,
)

# A request, a cache group, a logical block, and the tags that its blocks must carry from there to its last.
Expectation = tuple[str, int, int, array]

# The scheduler finds these itself.
RACE, NO_VERDICT, HANDOFF = "race", "no verdict", "handoff"
RULES = (*(rule.name.lower() for rule in Rule), RACE, NO_VERDICT, HANDOFF)


class Load(NamedTuple):
    """Positions that a connector fills without a slot mapping. `blocks` and `tags` start at logical block 0."""

    group: int
    start: int
    tokens: np.ndarray
    blocks: np.ndarray
    tags: np.ndarray

    def count_blocks(self, span: int) -> int:
        return int(np.count_nonzero(self.blocks[self.start // span : -(-(self.start + len(self.tokens)) // span)]))


class Copy(NamedTuple):
    """A copy-on-write, with the XOR of the two blocks' tags."""

    source: int
    target: int
    tag_change: int


class Checkpoint(NamedTuple):
    """A block outside the block table, where a step of prefill leaves the Mamba state after `offset` of its tokens."""

    offset: int
    block: int
    tag: int


@dataclass(slots=True)
class Update:
    """What changed since the previous step."""

    step: int
    grants: dict[int, int] = field(default_factory=dict)  # Block to tag: of two grants in a step, the later stands.
    expectations: list[Expectation] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    loads_are_sync: bool = False  # Such a connector may also write over the blocks of a local prefix hit.
    copies: list[Copy] = field(default_factory=list)
    checkpoints: dict[tuple[str, int], Checkpoint] = field(default_factory=dict)  # By request and cache group.
    full_blocks: Sequence[int] = ()  # The blocks to seal or verify, and then their labels.


class Violation(NamedTuple):
    request_id: str
    rank: int
    rule: str
    group: int
    block: int
    position: int
    tainted_from: int  # What the request wrote from this position on came from a bad read.


class Verdict(NamedTuple):
    step: int
    rank: int
    blocks_checked: int
    violations: list[Violation]
    blocks_unverified: int = 0
