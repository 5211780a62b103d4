"""What the scheduler and the workers tell each other. None of it is prompt text, but a `Load` has token ids."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

UPDATE_ATTRIBUTE = "snug_update"  # On a SchedulerOutput. vLLM's warm-up steps have none.


class Expectation(NamedTuple):
    """The tags that a request's logical pages must carry, from `first_page` to its last."""

    request_id: str
    group: int
    first_page: int
    tags: np.ndarray


class Load(NamedTuple):
    """Positions that a connector fills without a slot mapping. `pages` and `tags` start at logical page 0."""

    group: int
    start: int
    tokens: np.ndarray
    pages: np.ndarray
    tags: np.ndarray


class Copy(NamedTuple):
    """A copy-on-write, with the XOR of the two pages' tags."""

    source: int
    target: int
    tag_change: int


@dataclass(slots=True)
class Update:
    """What changed since the previous step."""

    step: int
    grants: dict[int, int] = field(default_factory=dict)  # Page to tag: of two grants in a step, the later stands.
    expectations: list[Expectation] = field(default_factory=list)
    fills: list[Load | Copy] = field(default_factory=list)


class Violation(NamedTuple):
    request_id: str
    rank: int
    rule: str
    group: int
    page: int
    position: int
    step_start: int  # What the request wrote from this position on came from a bad read.


class Verdict(NamedTuple):
    step: int
    rank: int
    violations: list[Violation]
