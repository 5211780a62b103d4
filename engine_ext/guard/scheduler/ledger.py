"""The scheduler's account of who was granted which block, kept apart from vLLM's own.

A step of decode comes here only for the requests that cross into a new block.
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

NULL_BLOCK = 0
_NEVER_GRANTED = 1
_HASH_BITS = 2**63 - 1 - GROUP_BITS


def _label(block_hash: bytes, group: int) -> int:
    return hash(block_hash) & _HASH_BITS | group


@dataclass(slots=True, eq=False)
class Holding:
    """One request's blocks in one cache group, by logical block, from its admission until it lets them go."""

    request_id: str
    group: int
    blocks: array = field(default_factory=lambda: array("q"))
    tags: array = field(default_factory=lambda: array("q"))  # 0 for the null block; negated after a false hit.
    sent: int = 0  # The workers know the tags before this logical block.
    passed: int = 0  # A window has left the blocks before this one.
    full: int = 0  # The blocks before this one are sealed.
    inherited: int = 0  # And those before this one came from a prefix hit.
    false_hits: list[tuple[bytes, int]] = field(default_factory=list)  # (block hash, block)
    copied: tuple[int, int] | None = None  # (logical block, the source's tag) of a copy-on-write
    checkpoints: list[tuple[int, int]] = field(default_factory=list)  # (position, tag) of states left for others


class Ledger:
    def __init__(self, num_blocks: int, groups: Mapping[int, Geometry], seals: Seals | None = None) -> None:
        self.groups, self.seals = groups, seals
        self.tags = array("q", [0]) + array("q", [_NEVER_GRANTED]) * (num_blocks - 1)
        self._last_tag = _NEVER_GRANTED
        # A publication mixes the block's label with the publisher's tag, so a new grant voids it.
        self._published = array("q", [0]) * num_blocks
        self._published_in_part: dict[int, set[int]] = {}
        self.live: dict[int, dict[str, Holding]] = {group: {} for group in groups}
        self._retired: deque[tuple[int, Holding]] = deque()  # With the last step that may still report on it.
        self.update = Update(step=0)

    def grant(self, blocks: Iterable[Any]) -> None:
        for block in blocks:
            block_id = block.block_id
            self.tags[block_id] = self.update.grants[block_id] = self._last_tag = self._last_tag + 1
            if self.seals:
                self.seals.labels[block_id] = NOT_FULL
            if self._published_in_part:
                self._published_in_part.pop(block_id, None)

    def holding(self, request_id: str, group: int, blocks: Sequence[Any]) -> Holding:
        """Takes the tags of the blocks that are new to the request. It is called in the step that granted them."""
        if (holding := self.live[group].get(request_id)) is None:
            holding = self.live[group][request_id] = Holding(request_id, group)
        for block in blocks[len(holding.blocks) :]:
            holding.blocks.append(block.block_id)
            holding.tags.append(self.tags[block.block_id])
        return holding

    def inherit(self, holding: Holding, is_partial: bool, hashes: Callable[[int], Sequence[bytes]]) -> None:
        """Start with a prefix hit. A block's present tag counts only if it was published under the request's own hash.

        `hashes` gives those that would do for a logical block, and the hit may end inside its last one.
        """
        for index, block in enumerate(holding.blocks):
            if block != NULL_BLOCK and not any(self._is_published(block, own, holding.group) for own in hashes(index)):
                holding.tags[index] *= -1
                holding.false_hits += [(own, block) for own in hashes(index)]
        if self.seals:
            holding.full = holding.inherited = len(holding.blocks) - is_partial
            self.seals.hold(holding.blocks[: holding.full], 1)

    def _is_published(self, block: int, block_hash: bytes, group: int) -> bool:
        record = _label(block_hash, group) ^ self.tags[block] << 8
        return record == self._published[block] or record in self._published_in_part.get(block, ())

    def publish_part(self, holding: Holding, index: int, block_hash: bytes) -> None:
        block, tag = holding.blocks[index], holding.tags[index]
        if self.tags[block] == tag:
            self._published_in_part.setdefault(block, set()).add(_label(block_hash, holding.group) ^ tag << 8)

    def fill(self, holding: Holding, index: int, block_hash: bytes) -> bool:
        """Once this step has run, the block holds accepted tokens only. If it is still its own, publish and seal it."""
        block, tag, seals = holding.blocks[index], holding.tags[index], self.seals
        label = _label(block_hash, holding.group)
        if is_own := self.tags[block] == tag != 0:
            self._published[block] = label ^ tag << 8
        if seals and index >= holding.full:
            holding.full = index + 1
            if index >= holding.passed:
                seals.holders[block] += 1
                if is_own:
                    seals.labels[block] = label
                    seals.due.append(block)
        return is_own or block == NULL_BLOCK

    def let_go(self, holding: Holding, end: int) -> None:
        """The request no longer holds the blocks before `end`."""
        if self.seals and holding.passed < min(end, holding.full):
            self.seals.hold(holding.blocks[holding.passed : min(end, holding.full)], -1)
        holding.passed = max(end, holding.passed)

    def copy(self, holding: Holding, index: int, target: int) -> None:
        """The request leaves a shared block for a copy of it, which was granted just now."""
        old, new = holding.tags[index], self.tags[target]
        if self.seals:
            self.seals.due.append(holding.blocks[index])
        self.update.copies.append(Copy(holding.blocks[index], target, abs(old) ^ new))
        holding.blocks[index], holding.tags[index] = target, new if old > 0 else -new
        holding.copied, holding.sent = (index, abs(old)), min(holding.sent, index)

    def checkpoint(self, holding: Holding, start: int, offset: int, block: int) -> None:
        """In its step from position `start`, the request writes a state to a block that was granted just now."""
        tag = self.tags[block]
        holding.checkpoints.append((start + offset, tag))
        self.update.checkpoints[holding.request_id, holding.group] = Checkpoint(offset, block, tag)

    def load(self, holding: Holding, start: int, tokens: Sequence[int]) -> None:
        self.update.loads.append(
            Load(holding.group, start, np.array(tokens, np.int32), np.array(holding.blocks), np.array(holding.tags))
        )

    def still_holds(self, holding: Holding, index: int) -> bool:
        return self.tags[holding.blocks[index]] == abs(holding.tags[index])

    def release(self, holding: Holding) -> None:
        del self.live[holding.group][holding.request_id]
        self._retired.append((self.update.step - 1, holding))

    def close_step(self, was_idle: bool = False) -> Update:
        update, self.update = self.update, Update(self.update.step + 1)
        if self.seals:
            update.full_blocks = self.seals.close_step(was_idle)
        return update

    def settle(self, step: int) -> None:
        """Every verdict up to this step is in."""
        while self._retired and self._retired[0][0] <= step:
            self._retired.popleft()

    def holdings(self) -> Iterator[Holding]:
        for live in self.live.values():
            yield from live.values()
        yield from (holding for _, holding in self._retired)

    def readers_of(self, block: int) -> Iterator[tuple[str, int]]:
        """Each request that holds this block or a copy of it, or has just let it go, and the block's first position."""
        for holding in self.holdings():
            span = self.groups[holding.group].span
            is_live = self.live[holding.group].get(holding.request_id) is holding
            for index in range(holding.passed if is_live else 0, len(holding.blocks)):
                if holding.blocks[index] == block and (self.still_holds(holding, index) or not is_live):
                    yield holding.request_id, index * span
            if holding.copied and holding.copied[1] == self.tags[block]:
                yield holding.request_id, holding.copied[0] * span

    def _written_from(self, holding: Holding, position: int) -> set[int]:
        """The tags of the blocks that depend on this position, or on a later one."""
        tags = {abs(tag) for tag in holding.tags[position // self.groups[holding.group].span :]}
        tags.update(tag for end, tag in holding.checkpoints if end > position)
        return tags - {0}

    def spread(self, starts: Mapping[str, int]) -> dict[str, int]:
        """Given where requests began to write from bad reads, add all who hold such a block, and so on from them."""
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
