"""The rule `race`. A connector's load is not ordered with the steps in flight, so it must not land in a block that one
of them uses.

No device sees this in time: it hears of the new grant only after the step that was overwritten.
"""

from collections import deque
from collections.abc import Container, Mapping
from typing import NamedTuple

from attention_backends.guard.geometry import NULL_BLOCK, Geometry
from engine_ext.guard.messages import RACE, Violation
from engine_ext.guard.scheduler.holding import Holding


class _StepInFlight(NamedTuple):
    step: int
    request_ids: Container[str]


class _FreedInUse(NamedTuple):
    """Blocks that a request has let go, though a step in flight still reads them."""

    last_step: int
    holding: Holding
    first_index: int
    end_index: int


class Races:
    def __init__(self, groups: Mapping[int, Geometry]) -> None:
        self._groups = groups
        self._in_flight: deque[_StepInFlight] = deque()
        self._freed: list[_FreedInUse] = []
        self._violations: list[Violation] = []

    def note_step(self, step: int, request_ids: Container[str]) -> None:
        self._in_flight.append(_StepInFlight(step, request_ids))

    def note_free(self, holding: Holding, first_index: int, end_index: int) -> None:
        steps = [step for step, request_ids in self._in_flight if holding.request_id in request_ids]
        if steps:
            self._freed.append(_FreedInUse(steps[-1], holding, first_index, end_index))

    def note_load(self, loader: Holding, first_index: int) -> None:
        """A load goes to the request's blocks from this index on. If one is in use, both requests break the rule."""
        loaded = enumerate(loader.block_ids[first_index:], first_index)
        targets = {block_id: block_index for block_index, block_id in loaded if block_id != NULL_BLOCK}
        for freed in self._freed:
            in_use = freed.holding.block_ids[freed.first_index : freed.end_index]
            for block_index, block_id in enumerate(in_use, freed.first_index):
                if block_id in targets:
                    self._violations.append(self._violation(freed.holding, block_index))
                    self._violations.append(self._violation(loader, targets[block_id]))
                    break

    def _violation(self, holding: Holding, block_index: int) -> Violation:
        position = block_index * self._groups[holding.group].span
        return Violation(
            holding.request_id,
            rank=0,
            rule=RACE,
            group=holding.group,
            block_id=holding.block_ids[block_index],
            position=position,
            tainted_from=position,
        )

    def settle(self, step: int) -> list[Violation]:
        """This step has ended. Returns what has been found since the last one, which is in time for its tokens."""
        while self._in_flight and self._in_flight[0].step <= step:
            self._in_flight.popleft()
        self._freed = [freed for freed in self._freed if freed.last_step > step]
        violations = self._violations
        self._violations = []
        return violations
