"""The scheduler's account of who was granted which block, kept apart from vLLM's own.

A step of decode comes here only for the requests that cross into a new block.
"""

from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from vllm.v1.core.kv_cache_utils import KVCacheBlock

from attention_backends.guard.checksums.layout import GROUP_BITS, MAX_GROUPS, label_of
from attention_backends.guard.geometry import NULL_BLOCK, Geometry
from attention_backends.guard.records import NO_TAG
from engine_ext.guard.messages import Copy, Load, StateCheckpoint, Update
from engine_ext.guard.scheduler.holding import CopySource, FalseHash, Holding, SavedState
from engine_ext.guard.scheduler.seals import Seals

_NEVER_GRANTED = 1  # A tag that no worker knows, so a request that holds such a block breaks the owner rule.


def _publication(label: int, tag: int) -> int:
    """One word that says "under this tag, the block holds this hash". A new grant changes the tag, and so voids it.

    The tag is mixed into the label's hash and leaves its group alone. So tags must stay below 2**55, which at a
    million grants a second takes a thousand years.
    """
    return label ^ (tag << GROUP_BITS)


class _Retired(NamedTuple):
    last_step: int  # The last that may still report on it.
    holding: Holding


class Ledger:
    def __init__(self, num_blocks: int, groups: Mapping[int, Geometry], seals: Seals | None = None) -> None:
        """Without `seals`, there are no checksums."""
        assert all(group < MAX_GROUPS for group in groups)
        self.groups = groups
        self.seals = seals
        self.update = Update(step=0)  # It fills until `close_step`.

        # By block id.
        self.tags = array("q", [_NEVER_GRANTED]) * num_blocks
        self.tags[NULL_BLOCK] = NO_TAG
        self._published = array("q", [0]) * num_blocks
        self._published_in_part: dict[int, set[int]] = {}  # A block that is not full may be found under several hashes.
        self._last_tag = _NEVER_GRANTED

        self.live: dict[int, dict[str, Holding]] = {group: {} for group in groups}  # By group and request id.
        self._retired: deque[_Retired] = deque()

    # Blocks are granted.

    def grant(self, blocks: Iterable[KVCacheBlock]) -> None:
        """Gives each a tag that no block has had before."""
        for block in blocks:
            block_id = block.block_id
            self._last_tag += 1
            self.tags[block_id] = self._last_tag
            self.update.grants[block_id] = self._last_tag
            if self.seals:
                self.seals.mark_not_full(block_id)
            if self._published_in_part:
                self._published_in_part.pop(block_id, None)

    def sync_holding(self, request_id: str, group: int, blocks: Sequence[KVCacheBlock]) -> Holding:
        """Makes the request's holding, or grows it to `blocks`, and notes the tags that the new ones have now.

        So call it in the step that granted them.
        """
        holding = self.live[group].get(request_id)
        if holding is None:
            holding = Holding(request_id, group)
            self.live[group][request_id] = holding
        for block in blocks[len(holding.block_ids) :]:
            holding.block_ids.append(block.block_id)
            holding.tags.append(self.tags[block.block_id])
        return holding

    def inherit(self, holding: Holding, ends_in_part: bool, own_hashes: Callable[[int], Sequence[bytes]]) -> None:
        """The holding's blocks are a prefix hit. One not published under the request's own hash is a false hit.

        `own_hashes` gives the hashes that would do for a block index. `ends_in_part` says that the last is not full.
        """
        for block_index, block_id in enumerate(holding.block_ids):
            if block_id == NULL_BLOCK:
                continue
            hashes = own_hashes(block_index)
            if not any(self._is_published(block_id, block_hash, holding.group) for block_hash in hashes):
                holding.false_hits.add(block_index)
                holding.false_hashes += [FalseHash(block_hash, block_id) for block_hash in hashes]
        if self.seals:
            holding.num_inherited = len(holding.block_ids) - 1 if ends_in_part else len(holding.block_ids)
            holding.num_full = holding.num_inherited
            self.seals.add_holder(holding.block_ids[: holding.num_full])

    def _is_published(self, block_id: int, block_hash: bytes, group: int) -> bool:
        publication = _publication(label_of(block_hash, group), self.tags[block_id])
        return publication == self._published[block_id] or publication in self._published_in_part.get(block_id, ())

    def copy(self, holding: Holding, block_index: int, target: int) -> None:
        """The request leaves a shared block for a copy of it, which was granted just now."""
        source = holding.block_ids[block_index]
        source_tag = holding.tags[block_index]
        target_tag = self.tags[target]
        if self.seals:
            self.seals.make_due([source])
        self.update.copies.append(Copy(source, target, tag_change=source_tag ^ target_tag))
        if source_tag == NO_TAG:  # No hit ends in the null block.
            holding.false_hits.add(block_index)
        holding.block_ids[block_index] = target
        holding.tags[block_index] = target_tag
        holding.copy_source = CopySource(block_index, source_tag)
        holding.num_sent = min(holding.num_sent, block_index)

    def checkpoint(self, holding: Holding, first_written: int, offset: int, block_id: int) -> None:
        """After `offset` of this step's tokens, the request writes its state to a block that was granted just now."""
        tag = self.tags[block_id]
        holding.saved_states.append(SavedState(first_written + offset, tag))
        self.update.checkpoints[holding.request_id, holding.group] = StateCheckpoint(offset, block_id, tag)

    # Blocks are filled.

    def load(self, holding: Holding, start: int, tokens: Sequence[int]) -> None:
        """A connector is to fill these positions."""
        block_ids = np.array(holding.block_ids)
        expected_tags = np.array(holding.expected_tags(0))
        self.update.loads.append(Load(holding.group, start, np.array(tokens, np.int32), block_ids, expected_tags))

    def publish_part(self, holding: Holding, block_index: int, block_hash: bytes) -> None:
        """Others may now hit the start of a block that is not full."""
        if self.still_holds(holding, block_index) and block_index not in holding.false_hits:
            publication = _publication(label_of(block_hash, holding.group), holding.tags[block_index])
            self._published_in_part.setdefault(holding.block_ids[block_index], set()).add(publication)

    def fill(self, holding: Holding, block_index: int, block_hash: bytes) -> bool:
        """Once this step has run, the block is full of accepted tokens. It is then published and sealed.

        Neither happens if the block is not the request's own. Returns whether vLLM may cache it.
        """
        block_id = holding.block_ids[block_index]
        tag = holding.tags[block_index]
        label = label_of(block_hash, holding.group)
        is_own = tag != NO_TAG and tag == self.tags[block_id] and block_index not in holding.false_hits
        if is_own:
            self._published[block_id] = _publication(label, tag)
        if self.seals and block_index >= holding.num_full:
            holding.num_full = block_index + 1
            if block_index >= holding.num_released:
                self.seals.holders[block_id] += 1
                if is_own:
                    self.seals.mark_full(block_id, label)
        return is_own or block_id == NULL_BLOCK

    # Blocks are let go.

    def still_holds(self, holding: Holding, block_index: int) -> bool:
        """False once the block has been granted again."""
        return self.tags[holding.block_ids[block_index]] == holding.tags[block_index]

    def release(self, holding: Holding, end_index: int) -> None:
        """The request no longer holds the blocks before this index."""
        end_of_full = min(end_index, holding.num_full)
        if self.seals and holding.num_released < end_of_full:
            self.seals.remove_holder(holding.block_ids[holding.num_released : end_of_full])
        holding.num_released = max(end_index, holding.num_released)

    def retire(self, holding: Holding) -> None:
        """The request has ended or been preempted. Its holding stays until the steps in flight have reported."""
        del self.live[holding.group][holding.request_id]
        self._retired.append(_Retired(self.update.step - 1, holding))

    def is_live(self, holding: Holding) -> bool:
        return self.live[holding.group].get(holding.request_id) is holding

    def holdings(self) -> Iterator[Holding]:
        """The live ones, and those that a verdict may still concern."""
        for by_request in self.live.values():
            yield from by_request.values()
        for retired in self._retired:
            yield retired.holding

    # A step leaves, and its verdicts come back.

    def close_step(self, was_idle: bool = False) -> Update:
        update = self.update
        self.update = Update(update.step + 1)
        if self.seals:
            update.due_blocks, update.due_labels = self.seals.close_step(was_idle)
        return update

    def settle(self, step: int) -> None:
        """Every verdict up to this step is in."""
        while self._retired and self._retired[0].last_step <= step:
            self._retired.popleft()
