"""Checksums and sentinels, in plain torch. layout.py has the formulas."""

import ctypes

import torch

from attention_backends.guard.checksums.layout import (
    KEY_MULTIPLIER,
    KEY_SHIFT,
    PIECE_WORDS,
    SENTINEL_WORDS,
    Contents,
    Piece,
)
from attention_backends.guard.findings import CODE, FIRST_WRITTEN, encode
from attention_backends.guard.geometry import NULL_BLOCK, Geometry
from attention_backends.guard.records import GroupInputs, Records
from attention_backends.guard.rules import Rule

_WORD_MASK = 2**32 - 1


def keyed_sum(address: int, count: int, first: int) -> torch.Tensor:
    """The sum of word[i] * key(first + i), over the `count` words at `address`."""
    words = torch.tensor(list((ctypes.c_uint32 * count).from_address(address)), dtype=torch.int64)
    keys = ((first + torch.arange(count)) * KEY_MULTIPLIER) & _WORD_MASK
    keys ^= keys >> KEY_SHIFT
    return (words * keys).sum()


def _sum_of_slot(pieces: torch.Tensor, block_id: int, offset: int, is_sentinel: bool) -> torch.Tensor:
    total = torch.tensor(0)
    for index, piece in enumerate(map(Piece._make, pieces.tolist())):
        num_entries, slots_since = divmod(offset + 1, piece.slots_per_entry)
        if num_entries and (is_sentinel or not slots_since):
            part, entry = divmod(num_entries - 1, piece.entries_in_part)
            distance = block_id * piece.block_stride + part * piece.part_stride + entry * piece.entry_stride
            num_words = min(piece.num_words, SENTINEL_WORDS) if is_sentinel else piece.num_words
            total += keyed_sum(piece.address + distance, num_words, index * PIECE_WORDS + 1)
    return total


def _checksum(contents: Contents, block_id: int, offset: int) -> torch.Tensor:
    return _sum_of_slot(contents.pieces, block_id, offset, is_sentinel=False)


def _sentinel(contents: Contents, block_id: int, offset: int) -> torch.Tensor:
    total = _sum_of_slot(contents.pieces[: contents.num_layers], block_id, offset, is_sentinel=True)
    return (total ^ (total >> 32)).int()


def record(contents: Contents, slots: torch.Tensor) -> None:
    """Notes what these slots hold now, and lengthens their blocks to reach them. A negative slot is padding."""
    for slot in slots.tolist():
        block_id, offset = divmod(slot, contents.block_size)
        if NULL_BLOCK < block_id < len(contents.owners):
            contents.checksums[block_id, offset] = _checksum(contents, block_id, offset)
            contents.sentinels[block_id, offset] = _sentinel(contents, block_id, offset)
            contents.lengths[block_id] = max(int(contents.lengths[block_id]), offset + 1)


def verify(contents: Contents, block_ids: torch.Tensor, tags: torch.Tensor, changed: torch.Tensor) -> None:
    """changed[i] = tags[i], if that block still has that tag and one of its slots differs from its checksum."""
    for item, (block_id, tag) in enumerate(zip(block_ids.tolist(), tags.tolist(), strict=True)):
        if contents.owners[block_id] != tag:
            continue
        for offset in range(int(contents.lengths[block_id])):
            if contents.checksums[block_id, offset] != _checksum(contents, block_id, offset):
                changed[item] = tag


def check_sentinels(
    contents: Contents, records: Records, geometry: Geometry, inputs: GroupInputs, findings: torch.Tensor
) -> None:
    """The overwrite rule, for the last slot that each block had before this step. It follows `tags.check`.

    A block that is not the request's own is left to the other rules. The position that it reports is the last in the
    block, so those rules come first within a block too.
    """
    for request, row in enumerate(inputs.rows.tolist()):
        first_written = int(findings[request, FIRST_WRITTEN])
        first_read = geometry.first_read(first_written)
        if first_read == first_written:
            continue
        num_old_slots = geometry.num_on_rank(first_written)
        for block_index in range(first_read // geometry.span, (num_old_slots - 1) // geometry.block_size + 1):
            block_id = int(inputs.block_table[request, block_index])
            if not NULL_BLOCK < block_id < len(records.owners):
                continue
            if records.owners[block_id] != records.expected[row, block_index]:
                continue
            offset = min(num_old_slots - block_index * geometry.block_size, geometry.block_size) - 1
            if contents.sentinels[block_id, offset] != _sentinel(contents, block_id, offset):
                position = min((block_index + 1) * geometry.span, first_written) - 1
                findings[request, CODE] = min(int(findings[request, CODE]), encode(position, Rule.OVERWRITE, block_id))
