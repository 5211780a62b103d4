"""Who else is affected when a request has read a wrong block.

What it writes from then on is wrong too, but passes every rule. So the ledger is asked who holds those blocks.
"""

from collections.abc import Iterable, Iterator

from attention_backends.guard.records import NO_TAG
from engine_ext.guard.scheduler.holding import Holding
from engine_ext.guard.scheduler.ledger import Ledger

Taints = dict[str, int]  # For each request id, the first position that cannot be trusted.


def earliest(positions: Iterable[tuple[str, int]]) -> Taints:
    """Each request's lowest position. The order is by request id, so that every rank's scheduler has the same."""
    taints: Taints = {}
    for request_id, position in sorted(positions, reverse=True):
        taints[request_id] = min(position, taints.get(request_id, position))
    return taints


def readers_of(ledger: Ledger, block_id: int) -> Iterator[tuple[str, int]]:
    """Each request that holds this block or a copy of it, or has just let it go, with the block's first position."""
    for holding in ledger.holdings():
        span = ledger.groups[holding.group].span
        is_live = ledger.is_live(holding)
        first_index = holding.num_released if is_live else 0
        for block_index in range(first_index, len(holding.block_ids)):
            if holding.block_ids[block_index] != block_id:
                continue
            if not is_live or ledger.still_holds(holding, block_index):
                yield holding.request_id, block_index * span
        if holding.copy_source and holding.copy_source.tag == ledger.tags[block_id]:
            yield holding.request_id, holding.copy_source.block_index * span


def blocks_with(ledger: Ledger, tags: set[int]) -> Iterator[tuple[Holding, int]]:
    """Each holding that has a block with one of these tags, once with the index of each such block."""
    for holding in ledger.holdings():
        for block_index, tag in enumerate(holding.tags):
            if tag in tags:
                yield holding, block_index


def spread(ledger: Ledger, taints: Taints, is_late: bool = False) -> Taints:
    """Adds each request that holds a block which these wrote after their taint began, and so on from those.

    A fault that is found late may also have gone through a store, so it then reaches all who loaded from these.
    """
    taints = dict(taints)
    while taints:
        reached = _holders_of(ledger, _tainted_tags(ledger, taints), apart_from=taints)
        if is_late:
            reached = earliest([*reached.items(), *_loaders_from(ledger, taints)])
        if not reached:
            break
        taints |= reached
    return taints


def _loaders_from(ledger: Ledger, taints: Taints) -> Iterator[tuple[str, int]]:
    for holding in ledger.holdings():
        if holding.request_id not in taints:
            for writer_id in taints.keys() & holding.store_writers:
                yield holding.request_id, taints[writer_id]


def _tainted_tags(ledger: Ledger, taints: Taints) -> set[int]:
    """Of the blocks and the saved states that depend on a tainted position."""
    tags: set[int] = set()
    for holding in ledger.holdings():
        if holding.request_id not in taints:
            continue
        position = taints[holding.request_id]
        first_index = position // ledger.groups[holding.group].span
        tags.update(holding.tags[first_index:])
        tags.update(state.tag for state in holding.saved_states if state.end > position)
    return tags - {NO_TAG}


def _holders_of(ledger: Ledger, tags: set[int], apart_from: Taints) -> Taints:
    holders: Taints = {}
    for holding in ledger.holdings():
        if holding.request_id in apart_from:
            continue
        for block_index in _indices_with(holding, tags):
            position = block_index * ledger.groups[holding.group].span
            holders[holding.request_id] = min(position, holders.get(holding.request_id, position))
    return holders


def _indices_with(holding: Holding, tags: set[int]) -> list[int]:
    """Where the request holds a block with one of these tags, or a copy of one."""
    block_indices = [block_index for block_index, tag in enumerate(holding.tags) if tag in tags]
    if holding.copy_source and holding.copy_source.tag in tags:
        block_indices.append(holding.copy_source.block_index)
    return block_indices


def tainted_blocks(ledger: Ledger, taints: Taints) -> set[int]:
    """The ids of these requests' blocks from their taint on, unless a block has been granted again."""
    block_ids = set()
    for holding in ledger.holdings():
        if holding.request_id not in taints:
            continue
        first_index = taints[holding.request_id] // ledger.groups[holding.group].span
        for block_index in range(first_index, len(holding.block_ids)):
            if ledger.still_holds(holding, block_index):
                block_ids.add(holding.block_ids[block_index])
    return block_ids
