"""The guard's rules for one cache group, as plain tensor code.

`stamp` marks the slots that a step wrote. Once every group has stamped, `check` walks the positions that it read.
A group of recurrent states has no slots, and gets `check_states` instead.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import torch

POISON, CORRUPT = -1, -2  # In place of an owner's tag, until the block is granted again.
CLEAN = 2**63 - 1
TILE = 512


class Rule(IntEnum):
    PREFIX = 0  # A prefix hit gave a block that was not published under the request's own hash.
    POISON = 1  # A request wrote into this block without owning it.
    OWNER = 2  # The block is not the one that the request was granted for this position.
    STAMP = 3  # The slot was never written, or was written for another position or token.
    CHECKSUM = 4  # The bytes of a full block have changed since it was sealed.


class Geometry(NamedTuple):
    block_size: int
    window: int = 0  # Positions that a query sees, its own included; 0 for all.
    chunk: int = 0  # With chunked local attention, a query sees only its own chunk.
    cp_size: int = 1  # Decode context parallelism deals runs of `cp_interleave` positions to the ranks.
    cp_rank: int = 0
    cp_interleave: int = 1
    states: int = 0  # For Mamba, the blocks that hold a request's running state: one, and one for each draft.

    @property
    def span(self) -> int:
        """The positions of one logical block."""
        return self.block_size * self.cp_size

    def first_read(self, start: int) -> int:
        """The first position that a step reads, if it writes from `start` on."""
        return start - start % self.chunk if self.chunk else max(start + 1 - self.window, 0) if self.window else 0


class Records(NamedTuple):
    owners: torch.Tensor  # int64 [blocks]: the tag of each block's present grant
    stamps: torch.Tensor  # int32 [blocks, at least block size]
    checksums: torch.Tensor  # int64 [blocks]: a full block's checksum; 0 from a grant or a write until it is sealed
    expected: torch.Tensor  # int64 [rows, logical blocks]: a tag, negated after a false hit, and 0 past the last block
    verified: torch.Tensor  # int64 [rows, positions / TILE]: a kernel's notes on what has passed; 0 for a new request


class Step(NamedTuple):
    rows: torch.Tensor  # int64 [requests]: each request's row in `expected` and `tokens`
    query_start_loc: torch.Tensor  # int32 [requests + 1]
    seq_lens: torch.Tensor  # int32 [requests]
    input_ids: torch.Tensor  # int32 [step's tokens]: drafts are here, and not yet in `tokens`
    tokens: torch.Tensor  # int32 [rows, positions]
    block_table: torch.Tensor  # int32 [requests, logical blocks]
    slots: torch.Tensor  # int64 [step's tokens]


def decode(code: int) -> tuple[int, Rule, int]:
    """A verdict's position, rule and block. The earliest position has the lowest code."""
    return code >> 35, Rule(code >> 32 & 7), code & 0xFFFFFFFF


def locate(geometry: Geometry, position: Any) -> tuple[Any, Any, Any]:
    """A position's logical block, its offset there, and whether this rank holds it."""
    run = position // geometry.cp_interleave
    local = run // geometry.cp_size * geometry.cp_interleave + position % geometry.cp_interleave
    return local // geometry.block_size, local % geometry.block_size, run % geometry.cp_size == geometry.cp_rank


def stamp_of(tag: torch.Tensor, position: torch.Tensor, token: torch.Tensor) -> torch.Tensor:
    """The tag enters by XOR alone, so that a copied block's stamps can be moved to its new tag."""
    mixed = ((position.long() << 32) + token.long() + 1) * 0x2545F4914F6CDD1D
    return ((mixed ^ mixed >> 32) * 0x5851F42D4C957F2D >> 32 ^ tag).int()


def _entry(row: torch.Tensor, index: int) -> int:
    return int(row[index]) if 0 <= index < len(row) else 0


def stamp(records: Records, geometry: Geometry, step: Step, verdicts: torch.Tensor) -> None:
    """Also starts each int64 verdict as (CLEAN, the first position that the request wrote, 0)."""
    for request, row in enumerate(step.rows.tolist()):
        begin, end = step.query_start_loc[request : request + 2].tolist()
        start = int(step.seq_lens[request]) - (end - begin)
        verdicts[request] = torch.tensor([CLEAN, start, 0])
        for position, at in enumerate(range(begin, end), start):
            block, offset = divmod(int(step.slots[at]), geometry.block_size)
            if 0 < block < len(records.owners):
                tag = abs(_entry(records.expected[row], locate(geometry, position)[0]))
                records.stamps[block, offset] = stamp_of(torch.tensor(tag), torch.tensor(position), step.input_ids[at])
                records.checksums[block] = 0
                if records.owners[block] != tag:
                    records.owners[block] = POISON


def _broken_rule(records: Records, tag: int, block: int, offset: int, wanted: torch.Tensor) -> Rule | None:
    owner = _entry(records.owners, block)
    if tag < 0:
        return Rule.PREFIX
    if owner == POISON:
        return Rule.POISON
    if owner == CORRUPT:
        return Rule.CHECKSUM
    if owner != tag or tag == 0:
        return Rule.OWNER
    return None if records.stamps[block, offset] == wanted else Rule.STAMP


def check(records: Records, geometry: Geometry, step: Step, verdicts: torch.Tensor) -> None:
    """Replaces CLEAN with the code of the request's earliest violation, and 0 with the blocks that it read."""
    for request, row in enumerate(step.rows.tolist()):
        begin, end = step.query_start_loc[request : request + 2].tolist()
        start = int(step.seq_lens[request]) - (end - begin)
        tokens = torch.cat([step.tokens[row, :start], step.input_ids[begin:end]])
        first = geometry.first_read(start)
        verdicts[request, 2] = (len(tokens) - 1) // geometry.span - first // geometry.span + 1
        for position in range(first, len(tokens)):
            index, offset, held = locate(geometry, position)
            tag, block = _entry(records.expected[row], index), _entry(step.block_table[request], index)
            wanted = stamp_of(torch.tensor(tag), torch.tensor(position), tokens[position])
            rule = _broken_rule(records, tag, block, offset, wanted)
            # A rejected draft may have left the very stamp that a stray write should have made.
            slot = int(step.slots[begin + position - start]) if position >= start else -1
            if rule is None and 0 <= slot != block * geometry.block_size + offset:
                rule = Rule.STAMP
            if held and rule is not None:
                verdicts[request, 0] = position << 35 | rule << 32 | block & 0xFFFFFFFF
                break


def check_states(records: Records, geometry: Geometry, step: Step, verdicts: torch.Tensor) -> None:
    """The owner rule, for the block that a step's state comes from and those that it goes to."""
    for request, row in enumerate(step.rows.tolist()):
        begin, end = step.query_start_loc[request : request + 2].tolist()
        length, code = int(step.seq_lens[request]), CLEAN
        start, last = length - (end - begin), (length - 1) // geometry.block_size
        source = (start - 1) // geometry.block_size if start else last
        indices = {source, *range(last, last + geometry.states)}
        for index in indices:
            tag, block = _entry(records.expected[row], index), _entry(step.block_table[request], index)
            if (_entry(records.owners, block) != tag) if tag else block != 0:
                code = min(code, start << 35 | Rule.OWNER << 32 | block & 0xFFFFFFFF)
        verdicts[request] = torch.tensor([code, start, len(indices)])
