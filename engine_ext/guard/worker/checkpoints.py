"""The owner rule for Mamba states that a step of prefill writes outside its block tables, for later prefix hits.

Such a block is granted in the step that writes it, and its id is on the host, so this rule needs no kernel.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from attention_backends.guard.geometry import NULL_BLOCK
from engine_ext.guard.messages import StateCheckpoint, Update

Write = tuple[int, int]  # What vLLM tells the layers: an offset in the step's tokens, and a block id.


class Stray(NamedTuple):
    """A checkpoint that did not go where the ledger says."""

    request: int  # Its place in the batch.
    group: int
    block_id: int  # Where it went instead. The null block if it was left out.


def stray_checkpoints(
    update: Update, request_ids: Sequence[str], writes: Mapping[int, Mapping[int, Write]], groups: Iterable[int]
) -> list[Stray]:
    """`writes` is by cache group, and by the request's place in the batch."""
    if not (writes or update.checkpoints):
        return []
    strays = []
    for group in groups:
        for request, request_id in enumerate(request_ids):
            write = writes.get(group, {}).get(request)
            granted = update.checkpoints.get((request_id, group))
            if not _is_as_granted(write, granted, update):
                _, block_id = write or (0, NULL_BLOCK)
                strays.append(Stray(request, group, block_id))
    return strays


def _is_as_granted(write: Write | None, granted: StateCheckpoint | None, update: Update) -> bool:
    if granted is None:
        return write is None
    is_still_its_own = update.grants[granted.block_id] == granted.tag
    return is_still_its_own and write == (granted.offset, granted.block_id)
