"""The scheduler's account of who was granted which page, kept apart from vLLM's own.

A step of decode comes here only for the requests that cross into a new page.
"""

from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from attention_backends.guard.checksums.reference import GROUP_BITS
from attention_backends.guard.tags.reference import Geometry
from engine_ext.guard.messages import Checkpoint, Copy, Load, Update
from engine_ext.guard.scheduler.seals import NOT_FULL, Seals

NULL_PAGE = 0
_NEVER_GRANTED = 1
_HASH_BITS = 2**63 - 1 - GROUP_BITS


def _label(block_hash: bytes, group: int) -> int:
    return hash(block_hash) & _HASH_BITS | group


@dataclass(slots=True, eq=False)
class Holding:
    """One request's pages in one cache group, by logical page, from its admission until it lets them go."""

    request_id: str
    group: int
    pages: array = field(default_factory=lambda: array("q"))
    tags: array = field(default_factory=lambda: array("q"))  # 0 for the null page; negated after a false hit.
    sent: int = 0  # The workers know the tags before this logical page.
    passed: int = 0  # A window has left the pages before this one.
    full: int = 0  # The pages before this one are sealed.
    inherited: int = 0  # And those before this one came from a prefix hit.
    false_hits: list[tuple[bytes, int]] = field(default_factory=list)  # (block hash, page)
    copied: tuple[int, int] | None = None  # (logical page, the source's tag) of a copy-on-write
    checkpoints: list[tuple[int, int]] = field(default_factory=list)  # (position, tag) of states left for others


class Ledger:
    def __init__(self, num_pages: int, groups: Mapping[int, Geometry], seals: Seals | None = None) -> None:
        self.groups, self.seals = groups, seals
        self.tags = array("q", [0]) + array("q", [_NEVER_GRANTED]) * (num_pages - 1)
        self._last_tag = _NEVER_GRANTED
        # A publication mixes the page's label with the publisher's tag, so a new grant voids it.
        self._published = array("q", [0]) * num_pages
        self._published_in_part: dict[int, set[int]] = {}
        self.live: dict[int, dict[str, Holding]] = {group: {} for group in groups}
        self._retired: deque[tuple[int, Holding]] = deque()  # With the last step that may still report on it.
        self.update = Update(step=0)

    def grant(self, blocks: Iterable[Any]) -> None:
        for block in blocks:
            page = block.block_id
            self.tags[page] = self.update.grants[page] = self._last_tag = self._last_tag + 1
            if self.seals:
                self.seals.labels[page] = NOT_FULL
            if self._published_in_part:
                self._published_in_part.pop(page, None)

    def holding(self, request_id: str, group: int, blocks: Sequence[Any]) -> Holding:
        """Takes the tags of the blocks that are new to the request. It is called in the step that granted them."""
        if (holding := self.live[group].get(request_id)) is None:
            holding = self.live[group][request_id] = Holding(request_id, group)
        for block in blocks[len(holding.pages) :]:
            holding.pages.append(block.block_id)
            holding.tags.append(self.tags[block.block_id])
        return holding

    def inherit(self, holding: Holding, is_partial: bool, hashes: Callable[[int], Sequence[bytes]]) -> None:
        """Start with a prefix hit. A page's present tag counts only if it was published under the request's own hash.

        `hashes` gives those that would do for a logical page, and the hit may end inside its last one.
        """
        for index, page in enumerate(holding.pages):
            if page != NULL_PAGE and not any(self._is_published(page, own, holding.group) for own in hashes(index)):
                holding.tags[index] *= -1
                holding.false_hits += [(own, page) for own in hashes(index)]
        if self.seals:
            holding.full = holding.inherited = len(holding.pages) - is_partial
            self.seals.hold(holding.pages[: holding.full], 1)

    def _is_published(self, page: int, block_hash: bytes, group: int) -> bool:
        record = _label(block_hash, group) ^ self.tags[page] << 8
        return record == self._published[page] or record in self._published_in_part.get(page, ())

    def publish_part(self, holding: Holding, index: int, block_hash: bytes) -> None:
        page, tag = holding.pages[index], holding.tags[index]
        if self.tags[page] == tag:
            self._published_in_part.setdefault(page, set()).add(_label(block_hash, holding.group) ^ tag << 8)

    def fill(self, holding: Holding, index: int, block_hash: bytes) -> bool:
        """Once this step has run, the page holds accepted tokens only. If it is still its own, publish and seal it."""
        page, tag, seals = holding.pages[index], holding.tags[index], self.seals
        label = _label(block_hash, holding.group)
        if is_own := self.tags[page] == tag != 0:
            self._published[page] = label ^ tag << 8
        if seals and index >= holding.full:
            holding.full = index + 1
            if index >= holding.passed:
                seals.holders[page] += 1
                if is_own:
                    seals.labels[page] = label
                    seals.due.append(page)
        return is_own or page == NULL_PAGE

    def let_go(self, holding: Holding, end: int) -> None:
        """The request no longer holds the pages before `end`."""
        if self.seals and holding.passed < min(end, holding.full):
            self.seals.hold(holding.pages[holding.passed : min(end, holding.full)], -1)
        holding.passed = max(end, holding.passed)

    def copy(self, holding: Holding, index: int, target: int) -> None:
        """The request leaves a shared page for a copy of it, which was granted just now."""
        old, new = holding.tags[index], self.tags[target]
        if self.seals:
            self.seals.due.append(holding.pages[index])
        self.update.copies.append(Copy(holding.pages[index], target, abs(old) ^ new))
        holding.pages[index], holding.tags[index] = target, new if old > 0 else -new
        holding.copied, holding.sent = (index, abs(old)), min(holding.sent, index)

    def checkpoint(self, holding: Holding, start: int, offset: int, page: int) -> None:
        """In its step from position `start`, the request writes a state to a page that was granted just now."""
        tag = self.tags[page]
        holding.checkpoints.append((start + offset, tag))
        self.update.checkpoints[holding.request_id, holding.group] = Checkpoint(offset, page, tag)

    def load(self, holding: Holding, start: int, tokens: Sequence[int]) -> None:
        self.update.loads.append(
            Load(holding.group, start, np.array(tokens, np.int32), np.array(holding.pages), np.array(holding.tags))
        )

    def still_holds(self, holding: Holding, index: int) -> bool:
        return self.tags[holding.pages[index]] == abs(holding.tags[index])

    def release(self, holding: Holding) -> None:
        del self.live[holding.group][holding.request_id]
        self._retired.append((self.update.step - 1, holding))

    def close_step(self, was_idle: bool = False) -> Update:
        update, self.update = self.update, Update(self.update.step + 1)
        if self.seals:
            update.full_pages = self.seals.close_step(was_idle)
        return update

    def settle(self, step: int) -> None:
        """Every verdict up to this step is in."""
        while self._retired and self._retired[0][0] <= step:
            self._retired.popleft()

    def holdings(self) -> Iterator[Holding]:
        for live in self.live.values():
            yield from live.values()
        yield from (holding for _, holding in self._retired)

    def readers_of(self, page: int) -> Iterator[tuple[str, int]]:
        """Each request that holds this page or a copy of it, or has just let it go, and the page's first position."""
        for holding in self.holdings():
            span = self.groups[holding.group].span
            is_live = self.live[holding.group].get(holding.request_id) is holding
            for index in range(holding.passed if is_live else 0, len(holding.pages)):
                if holding.pages[index] == page and (self.still_holds(holding, index) or not is_live):
                    yield holding.request_id, index * span
            if holding.copied and holding.copied[1] == self.tags[page]:
                yield holding.request_id, holding.copied[0] * span

    def _written_from(self, holding: Holding, position: int) -> set[int]:
        """The tags of the pages that depend on this position, or on a later one."""
        tags = {abs(tag) for tag in holding.tags[position // self.groups[holding.group].span :]}
        tags.update(tag for end, tag in holding.checkpoints if end > position)
        return tags - {0}

    def spread(self, starts: Mapping[str, int]) -> dict[str, int]:
        """Given where requests began to write from bad reads, add all who hold such a page, and so on from them."""
        tainted = dict(starts)
        while tainted:
            bad: set[int] = set()
            for holding in self.holdings():
                if holding.request_id in tainted:
                    bad |= self._written_from(holding, tainted[holding.request_id])
            reached: dict[str, int] = {}
            for holding in self.holdings():
                held = [*enumerate(holding.tags), *([holding.copied] if holding.copied else [])]
                if holding.request_id not in tainted and (hits := [i for i, tag in held if abs(tag) in bad]):
                    position = min(hits) * self.groups[holding.group].span
                    reached[holding.request_id] = min(position, reached.get(holding.request_id, position))
            if not reached:
                break
            tainted |= reached
        return tainted
