"""What the scheduler, the workers and the front end tell each other. None of it holds any of a prompt."""

from array import array
from collections.abc import Sequence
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

# The request id of a clearance, which no request has, so vLLM ignores it. Its stop reason names the request to clear.
CLEARANCE_ID = "snug:clearance"


def name_of(rule: Rule) -> str:
    """As the log and the metrics show it."""
    return rule.name.lower()


# The rules that the scheduler applies itself, and that are not in a finding.
CHECKSUM = "checksum"
RACE = "race"
NO_VERDICT = "no verdict"
HANDOFF = "handoff"
RULES = (*map(name_of, Rule), CHECKSUM, RACE, NO_VERDICT, HANDOFF)


def int64_array() -> array:
    """For a step's few numbers, `array` is far quicker than numpy or torch."""
    return array("q")


# (request id, cache group, first block index, the entries of `Records.expected` from there to the request's last).
# A plain tuple, because a step may carry hundreds, and a named one takes several times as long to pickle.
Expectation = tuple[str, int, int, Sequence[int]]


NO_STORE_SLOT = -1


class Load(NamedTuple):
    """Blocks that a connector has filled, without a slot mapping. Each array is int64 [blocks]."""

    group: int
    block_ids: np.ndarray
    tags: np.ndarray
    num_positions: np.ndarray  # That were loaded into each. Only the last block may have fewer than all.
    store_slots: np.ndarray  # Where in this engine's own store each came from, or NO_STORE_SLOT.


class Audit(NamedTuple):
    """Blocks of one cache group to compare with their checksums, each with the tag that it must still have."""

    block_ids: array
    tags: array


@dataclass(slots=True)
class BlockWork:
    """What a worker does with the bytes of whole blocks, in this order."""

    loads: list[Load] = field(default_factory=list)
    stores: dict[int, int] = field(default_factory=dict)  # For each slot of the store that is filled, the block's id.
    audits: dict[int, Audit] = field(default_factory=dict)  # By cache group.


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
    copies: list[Copy] = field(default_factory=list)
    checkpoints: dict[tuple[str, int], StateCheckpoint] = field(default_factory=dict)  # By request id and cache group.
    before: BlockWork | None = None  # Ahead of all that the step does to the cache, which may reuse these blocks.
    after: BlockWork | None = None  # Once the forward pass has filled them.
    output_rank: int | None = None  # If the executor sets it, every other rank replies with its verdict alone.

    def work_before(self) -> BlockWork:
        self.before = self.before or BlockWork()
        return self.before

    def work_after(self) -> BlockWork:
        self.after = self.after or BlockWork()
        return self.after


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
    changed_tags: list[int]  # Of the blocks that differ from their checksums. The scheduler knows who holds them.
