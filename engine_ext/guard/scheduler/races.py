"""A connector's load is not ordered with the steps in flight, so it must not land in a block that one of them uses.

No device sees this in time: it hears of the new grant only after the step that was overwritten.
"""

from collections import deque
from collections.abc import Container, Mapping

from attention_backends.guard.tags.reference import Geometry
from engine_ext.guard.messages import RACE, Violation
from engine_ext.guard.scheduler.ledger import NULL_BLOCK, Holding


class Races:
    def __init__(self, groups: Mapping[int, Geometry]) -> None:
        self.groups = groups
        self.in_flight: deque[tuple[int, Container[str]]] = deque()  # Each step, and its requests.
        self._freed: list[tuple[int, Holding, int, int]] = []  # The last step to use a holding's blocks, and which.
        self._found: list[Violation] = []

    def freed(self, holding: Holding, first: int, end: int) -> None:
        if steps := [step for step, requests in self.in_flight if holding.request_id in requests]:
            self._freed.append((steps[-1], holding, first, end))

    def loading(self, holding: Holding, first: int) -> None:
        targets = {block: index for index, block in enumerate(holding.blocks[first:], first) if block != NULL_BLOCK}
        for _, user, low, high in self._freed:
            for index, block in enumerate(user.blocks[low:high], low):
                if block in targets:
                    self._found += [self._violation(user, index), self._violation(holding, targets[block])]
                    break

    def _violation(self, holding: Holding, index: int) -> Violation:
        position = index * self.groups[holding.group].span
        return Violation(holding.request_id, 0, RACE, holding.group, holding.blocks[index], position, position)

    def settle(self, step: int) -> list[Violation]:
        """What has been found since the last verdict, which is in time for the step that it concerns."""
        while self.in_flight and self.in_flight[0][0] <= step:
            self.in_flight.popleft()
        found, self._found, self._freed = self._found, [], [entry for entry in self._freed if entry[0] > step]
        return found
