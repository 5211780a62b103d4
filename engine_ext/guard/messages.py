"""What the scheduler, the workers and the front end tell each other. Only a `Load` holds any of a prompt."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput

from attention_backends.guard.rules import Rule

STOP_REASON = "snug_cache_guard"
BLOCK_FAILED = RequestError(
    code=STOP_REASON,
    message="The cache guard stopped this request, because a cache page failed its check. It is safe to retry.",
    retryable=True,
)


def name_of(rule: Rule) -> str:
    """As the log and the metrics show it."""
    return rule.name.lower()


# The rules that the scheduler checks itself, without a kernel.
RACE = "race"
NO_VERDICT = "no verdict"
HANDOFF = "handoff"
RULES = (*map(name_of, Rule), RACE, NO_VERDICT, HANDOFF)


def int64_array() -> array:
    """For a step's few numbers, `array` is far quicker than numpy or torch."""
    return array("q")


# (request id, cache group, first block index, the entries of `Records.expected` from there to the request's last).
# A plain tuple, because a step may carry hundreds, and a named one takes several times as long to pickle.
Expectation = tuple[str, int, int, array]


class Load(NamedTuple):
    """Positions that a connector fills without a slot mapping."""

    group: int
    start: int  # The position of the first of `tokens`.
    tokens: np.ndarray
    block_ids: np.ndarray  # All the request's blocks, from block index 0.
    expected_tags: np.ndarray  # Likewise.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def count_blocks(self, span: int) -> int:
        """Those that it fills, without the null blocks of a window."""
        first_index = self.start // span
        end_index = (self.end + span - 1) // span
        return int(np.count_nonzero(self.block_ids[first_index:end_index]))


class Copy(NamedTuple):
    """A copy-on-write."""

    source: int
    target: int
    tag_change: int  # The XOR of the two blocks' tags, which turns the source's stamps into the target's.


class StateCheckpoint(NamedTuple):
    """A block outside the block table, where a step of prefill leaves the Mamba state after `offset` of its tokens."""

    offset: int
    block_id: int
    tag: int


@dataclass(slots=True)
class Update:
    """From the scheduler to every worker: what has changed since the previous step."""

    step: int
    grants: dict[int, int] = field(default_factory=dict)  # Block id to tag. Of two grants in a step, the later stands.
    expectations: list[Expectation] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    loads_are_sync: bool = False  # Such a connector may also write over the blocks of a local prefix hit.
    copies: list[Copy] = field(default_factory=list)
    checkpoints: dict[tuple[str, int], StateCheckpoint] = field(default_factory=dict)  # By request id and cache group.
    due_blocks: array = field(default_factory=int64_array)  # The ids of the blocks to seal or verify.
    due_labels: array = field(default_factory=int64_array)  # And the label of each.


def attach_update(output: SchedulerOutput, update: Update) -> None:
    output.snug_update = update


def update_of(output: SchedulerOutput) -> Update | None:
    """None for a step that no scheduler made: vLLM makes some up, to warm up and to recover from a fault."""
    return vars(output).get("snug_update")


class Violation(NamedTuple):
    request_id: str
    rank: int
    rule: str  # One of RULES.
    group: int
    block_id: int
    position: int
    tainted_from: int  # What the request wrote from this position on came from a bad read.


class Verdict(NamedTuple):
    """From each worker to the scheduler."""

    step: int
    rank: int
    blocks_checked: int
    violations: list[Violation]
    blocks_unverified: int = 0
