"""The scheduler's account of who was granted which page, kept apart from vLLM's own."""

from array import array
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from engine_ext.guard.messages import Copy, Expectation, Load, Update

NULL_PAGE = 0
_NEVER_GRANTED = 1


@dataclass(slots=True, eq=False)
class Holding:
    """One request's pages in one cache group, by logical page, from its admission until it lets them go."""

    request_id: str
    group: int
    pages: array = field(default_factory=lambda: array("q"))
    tags: array = field(default_factory=lambda: array("q"))  # 0 for the null page; negated after a false hit.
    sent: int = 0  # The workers know the tags before this logical page.
    false_hits: list[tuple[Hashable, int]] = field(default_factory=list)  # (cache key, page)
    copied: tuple[int, int] | None = None  # (logical page, the source's tag) of a copy-on-write


class Ledger:
    def __init__(self, num_pages: int, page_tokens: Mapping[int, int]) -> None:
        """`page_tokens` gives the positions that a logical page spans, for each guarded group."""
        self.page_tokens = page_tokens
        self.tags = array("q", [_NEVER_GRANTED]) * num_pages
        self._last_tag = _NEVER_GRANTED
        # A publication is the hash of (cache key, the publisher's tag), so a new grant voids it.
        self._published = array("q", [0]) * num_pages
        self._published_in_part: dict[int, set[int]] = {}
        self._live: dict[tuple[str, int], Holding] = {}
        self._retired: deque[tuple[int, Holding]] = deque()  # With the last step that may still report on it.
        self._unsent: set[Holding] = set()
        self._update = Update(step=0)

    def grant(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._last_tag += 1
            self.tags[page] = self._update.grants[page] = self._last_tag
            self._published_in_part.pop(page, None)

    def holding(self, request_id: str, group: int) -> Holding:
        if (key := (request_id, group)) not in self._live:
            self._live[key] = Holding(request_id, group)
        return self._live[key]

    def take(self, holding: Holding, pages: Sequence[int]) -> None:
        """Append pages that were granted just now."""
        holding.pages.extend(pages)
        holding.tags.extend(0 if page == NULL_PAGE else self.tags[page] for page in pages)
        self._unsent.add(holding)

    def inherit(self, holding: Holding, pages: Sequence[int], keys: Callable[[int], Sequence[Hashable]]) -> None:
        """Start with a prefix hit. A page's present tag counts only if it was published under the request's own key.

        `keys` gives those that would do for a logical page.
        """
        self.take(holding, pages)
        for index, page in enumerate(pages):
            if page != NULL_PAGE and not any(self._is_published(page, key) for key in keys(index)):
                holding.tags[index] *= -1
                holding.false_hits += [(key, page) for key in keys(index)]

    def _is_published(self, page: int, key: Hashable) -> bool:
        record = hash((key, self.tags[page]))
        return record == self._published[page] or record in self._published_in_part.get(page, ())

    def publish(self, holding: Holding, index: int, key: Hashable, whole: bool) -> None:
        if index >= len(holding.pages) or not self.still_holds(holding, index):
            return
        page, record = holding.pages[index], hash((key, holding.tags[index]))
        if whole:
            self._published[page] = record
        else:
            self._published_in_part.setdefault(page, set()).add(record)

    def copy(self, holding: Holding, index: int, target: int) -> None:
        """The request leaves a shared page for a copy of it, which was granted just now."""
        old, new = holding.tags[index], self.tags[target]
        self._update.fills.append(Copy(holding.pages[index], target, abs(old) ^ new))
        holding.pages[index], holding.tags[index] = target, new if old > 0 else -new
        holding.copied, holding.sent = (index, abs(old)), min(holding.sent, index)
        self._unsent.add(holding)

    def load(self, holding: Holding, start: int, tokens: Sequence[int]) -> None:
        self._update.fills.append(
            Load(holding.group, start, np.array(tokens, np.int32), np.array(holding.pages), np.array(holding.tags))
        )

    def still_holds(self, holding: Holding, index: int) -> bool:
        return self.tags[holding.pages[index]] == abs(holding.tags[index])

    def release(self, request_id: str, group: int) -> Holding | None:
        if (holding := self._live.pop((request_id, group), None)) is not None:
            self._unsent.discard(holding)
            self._retired.append((self._update.step - 1, holding))
        return holding

    def close_step(self, admitted: Iterable[str], scheduled: Mapping[str, object]) -> Update:
        """The workers give an admitted request a fresh row, and have no row for one that still waits."""
        for request_id in admitted:
            for group in self.page_tokens:
                holding = self.holding(request_id, group)
                holding.sent = 0
                self._unsent.add(holding)
        update, self._update = self._update, Update(self._update.step + 1)
        for holding in [holding for holding in self._unsent if holding.request_id in scheduled]:
            tags = np.array(holding.tags[holding.sent :])
            update.expectations.append(Expectation(holding.request_id, holding.group, holding.sent, tags))
            holding.sent = len(holding.tags)
            self._unsent.remove(holding)
        return update

    def settle(self, step: int) -> None:
        """Every verdict up to this step is in."""
        while self._retired and self._retired[0][0] <= step:
            self._retired.popleft()

    def holdings(self) -> Iterator[Holding]:
        yield from self._live.values()
        yield from (holding for _, holding in self._retired)

    def spread(self, starts: Mapping[str, int]) -> dict[str, int]:
        """Given where requests began to write from bad reads, add all who hold such a page, and so on from them."""
        tainted = dict(starts)
        while True:
            bad = {
                abs(tag)
                for holding in self.holdings()
                if holding.request_id in tainted
                for tag in holding.tags[tainted[holding.request_id] // self.page_tokens[holding.group] :]
            } - {0}
            reached: dict[str, int] = {}
            for holding in self.holdings():
                held = [*enumerate(holding.tags), *([holding.copied] if holding.copied else [])]
                if holding.request_id not in tainted and (hits := [i for i, tag in held if abs(tag) in bad]):
                    position = min(hits) * self.page_tokens[holding.group]
                    reached[holding.request_id] = min(position, reached.get(holding.request_id, position))
            if not reached:
                return tainted
            tainted |= reached
