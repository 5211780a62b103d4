"""The scheduler's account of who was granted which block, kept apart from vLLM's own.

A step of decode comes here only for the requests that cross into a new block.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from vllm.v1.core.kv_cache_utils import KVCacheBlock

from attention_backends.guard.geometry import NULL_BLOCK, Geometry
from attention_backends.guard.records import NO_TAG
from engine_ext.guard.messages import Copy, StateCheckpoint, Update
from engine_ext.guard.scheduler.holding import CopySource, FalseHash, Holding, SavedState

_NEVER_GRANTED = 1  # A tag that no worker knows, so a request that holds such a block breaks the owner rule.
UNPUBLISHED = 0


def label_of(block_hash: bytes, group: int) -> int:
    """One word that says what a block holds."""
    return hash(block_hash) ^ group


class _Retired(NamedTuple):
    last_step: int  # The last that may still report on it.
    holding: Holding


class Ledger:
    def __init__(self, num_blocks: int, groups: Mapping[int, Geometry]) -> None:
        self.groups = groups
        self.update = Update(step=0)  # It fills until `close_step`.

        # By block id.
        self.tags = array("q", [_NEVER_GRANTED]) * num_blocks
        self.tags[NULL_BLOCK] = NO_TAG
        self.labels = array("q", [UNPUBLISHED]) * num_blocks  # What each is published as, under its present tag.
        self._partial_labels: dict[int, set[int]] = {}  # A block that is not full may be found under several hashes.
        self.writers: list[str | None] = [None] * num_blocks  # The id of the first request to hold it under its tag.
        self._last_tag = _NEVER_GRANTED

        self.live: dict[int, dict[str, Holding]] = {group: {} for group in groups}  # By group and request id.
        self._retired: list[_Retired] = []

    # Blocks are granted.

    def grant(self, blocks: Iterable[KVCacheBlock]) -> None:
        """Gives each a tag that no block has had before."""
        for block in blocks:
            block_id = block.block_id
            self._last_tag += 1
            self.tags[block_id] = self._last_tag
            self.update.grants[block_id] = self._last_tag
            self.labels[block_id] = UNPUBLISHED
            self.writers[block_id] = None
            if self._partial_labels:
                self._partial_labels.pop(block_id, None)

    def sync_holding(self, request_id: str, group: int, blocks: Sequence[KVCacheBlock]) -> Holding:
        """Makes the request's holding, or grows it to `blocks`, and notes the tags that the new ones have now.

        So call it in the step that granted them.
        """
        holding = self.live[group].get(request_id)
        if holding is None:
            holding = Holding(request_id, group)
            self.live[group][request_id] = holding
        for block in blocks[len(holding.block_ids) :]:
            block_id = block.block_id
            holding.block_ids.append(block_id)
            holding.tags.append(self.tags[block_id])
            if self.writers[block_id] is None and block_id != NULL_BLOCK:
                self.writers[block_id] = request_id
        return holding

    def inherit(self, holding: Holding, own_hashes: Callable[[int], Sequence[bytes]]) -> None:
        """The holding's blocks are a prefix hit. One not published under the request's own hash is a false hit.

        `own_hashes` gives the hashes that would do for a block index.
        """
        for block_index, block_id in enumerate(holding.block_ids):
            if block_id == NULL_BLOCK:
                continue
            hashes = own_hashes(block_index)
            if not any(self._is_published(block_id, block_hash, holding.group) for block_hash in hashes):
                holding.false_hits.add(block_index)
                holding.false_hashes += [FalseHash(block_hash, block_id) for block_hash in hashes]
        holding.num_inherited = len(holding.block_ids)
        holding.hit_writers = set(map(self.writers.__getitem__, holding.block_ids))

    def _is_published(self, block_id: int, block_hash: bytes, group: int) -> bool:
        label = label_of(block_hash, group)
        return label == self.labels[block_id] or label in self._partial_labels.get(block_id, ())

    def copy(self, holding: Holding, block_index: int, target: int) -> None:
        """The request leaves a shared block for a copy of it, which was granted just now."""
        source = holding.block_ids[block_index]
        source_tag = holding.tags[block_index]
        target_tag = self.tags[target]
        self.update.copies.append(Copy(source, target, tag_change=source_tag ^ target_tag))
        if source_tag == NO_TAG:  # No hit ends in the null block.
            holding.false_hits.add(block_index)
        holding.block_ids[block_index] = target
        holding.tags[block_index] = target_tag
        self.writers[target] = holding.request_id
        holding.copy_source = CopySource(block_index, source_tag)
        holding.num_sent = min(holding.num_sent, block_index)

    def checkpoint(self, holding: Holding, first_written: int, offset: int, block_id: int) -> None:
        """After `offset` of this step's tokens, the request writes its state to a block that was granted just now."""
        tag = self.tags[block_id]
        self.writers[block_id] = holding.request_id
        holding.saved_states.append(SavedState(first_written + offset, tag))
        self.update.checkpoints[holding.request_id, holding.group] = StateCheckpoint(offset, block_id, tag)

    # Blocks are published.

    def publish(self, holding: Holding, block_index: int, block_hash: bytes) -> bool:
        """Others may now hit this full block, unless it is not the request's own. Returns whether vLLM may cache it."""
        block_id = holding.block_ids[block_index]
        if block_id == NULL_BLOCK:
            return True
        is_own = self.tags[block_id] == holding.tags[block_index] and block_index not in holding.false_hits
        if is_own:
            self.labels[block_id] = label_of(block_hash, holding.group)
        return is_own

    def publish_part(self, holding: Holding, block_index: int, block_hash: bytes) -> None:
        """Others may now hit the start of a block that is not full."""
        if self.still_holds(holding, block_index) and block_index not in holding.false_hits:
            labels = self._partial_labels.setdefault(holding.block_ids[block_index], set())
            labels.add(label_of(block_hash, holding.group))

    def publish_state(self, block_id: int, block_hash: bytes, group: int) -> None:
        """A Mamba state sums up one prefix, so this replaces what the block was published as before."""
        self.labels[block_id] = label_of(block_hash, group)

    def move_state(self, source: int, target: int) -> None:
        """A request is to write over a state that it has published, so vLLM publishes a copy in its place."""
        self.labels[target] = self.labels[source]
        self.labels[source] = UNPUBLISHED
        self.writers[target] = self.writers[source]

    # Blocks are let go.

    def still_holds(self, holding: Holding, block_index: int) -> bool:
        """False once the block has been granted again."""
        return self.tags[holding.block_ids[block_index]] == holding.tags[block_index]

    def retire(self, holding: Holding) -> None:
        """The request has ended or been preempted. Its holding stays until every step that concerns it has reported."""
        last_step = max(self.update.step - 1, holding.last_audit)
        del self.live[holding.group][holding.request_id]
        self._retired.append(_Retired(last_step, holding))

    def is_live(self, holding: Holding) -> bool:
        return self.live[holding.group].get(holding.request_id) is holding

    def holdings(self) -> Iterator[Holding]:
        """The live ones, and those that a verdict may still concern."""
        for by_request in self.live.values():
            yield from by_request.values()
        for retired in self._retired:
            yield retired.holding

    # A step leaves, and its verdicts come back.

    def close_step(self) -> Update:
        update = self.update
        self.update = Update(update.step + 1)
        return update

    def settle(self, step: int) -> None:
        """Every verdict up to this step is in."""
        if self._retired:
            self._retired = [retired for retired in self._retired if retired.last_step > step]
