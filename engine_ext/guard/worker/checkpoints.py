"""The owner rule for Mamba states that a step of prefill writes outside its block tables, for later prefix hits.

Such a block is granted in the step that writes it, and its number is on the host, so this rule needs no kernel.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from engine_ext.guard.messages import Update
from engine_ext.guard.scheduler.ledger import NULL_BLOCK


class Stray(NamedTuple):
    """A checkpoint that did not go where the ledger says."""

    row: int
    group: int
    block: int  # Where it went instead. The null block if it was left out.


def stray_checkpoints(
    update: Update,
    request_ids: Sequence[str],
    given: Mapping[int, Mapping[int, tuple[int, int]]],
    groups: Iterable[int],
) -> list[Stray]:
    """`given` is what the layers are told, by group and row: an offset in the step's tokens, and a block."""
    if not (given or update.checkpoints):
        return []
    strays = []
    for group in groups:
        for row, request_id in enumerate(request_ids):
            written = given.get(group, {}).get(row)
            granted = update.checkpoints.get((request_id, group))
            if granted is None:
                is_sound = written is None
            else:
                is_still_its_own = update.grants[granted.block] == granted.tag
                is_sound = is_still_its_own and written == (granted.offset, granted.block)
            if not is_sound:
                strays.append(Stray(row, group, NULL_BLOCK if written is None else written[1]))
    return strays
