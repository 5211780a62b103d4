"""Checksums and sentinels on the CPU. layout.py has the formulas, and reference.py says what each kernel does."""

from typing import Any

import numba
import numpy as np
import torch

from attention_backends.guard.checksums.layout import (
    KEY_MULTIPLIER,
    KEY_SHIFT,
    PIECE_WORDS,
    SENTINEL_WORDS,
    Contents,
    Piece,
)
from attention_backends.guard.findings import CODE, FIRST_WRITTEN
from attention_backends.guard.geometry import NULL_BLOCK, Geometry
from attention_backends.guard.records import GroupInputs, Records
from attention_backends.guard.rules import Rule
from attention_backends.guard.tags.cpu import Arrays, Integers, encode, first_read_of
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.vectors import Array

ADDRESS, BLOCK_STRIDE, PART_STRIDE, ENTRIES_IN_PART, ENTRY_STRIDE, NUM_WORDS, SLOTS_PER_ENTRY = range(
    len(Piece._fields)
)
_LINE_WORDS = 16  # In a cache line.


@v.inlined
def keyed_sum(address: int, count: int, first: int) -> np.int64:
    """The sum of word[i] * key(first + i). With these casts, LLVM makes a loop of widening multiplies."""
    words = numba.carray(v.pointer_to(address), count, np.uint32)
    total = np.uint64(0)
    for i in range(count):
        key = np.uint32((first + i) * KEY_MULTIPLIER)
        total += np.uint64(words[i]) * np.uint64(np.uint32(key ^ (key >> KEY_SHIFT)))
    return np.int64(total)


@v.inlined
def _latest_entry(pieces: Array, piece: int, offset: int) -> int:
    """The last entry that is complete once this slot is written, or -1."""
    slots_per_entry = pieces[piece, SLOTS_PER_ENTRY]
    return offset if slots_per_entry == 1 else (offset + 1) // slots_per_entry - 1  # A division is slow.


@v.inlined
def _address_of(pieces: Array, piece: int, block_id: int, entry: int) -> int:
    address = pieces[piece, ADDRESS] + block_id * pieces[piece, BLOCK_STRIDE]
    if entry >= pieces[piece, ENTRIES_IN_PART]:  # Most blocks have one part.
        part, entry = divmod(entry, pieces[piece, ENTRIES_IN_PART])
        address += part * pieces[piece, PART_STRIDE]
    return address + entry * pieces[piece, ENTRY_STRIDE]


@v.inlined
def _prefetch(address: int, count: int) -> None:
    words = numba.carray(v.pointer_to(address), count, np.uint32)
    for first in range(0, count, _LINE_WORDS):
        v.prefetch(words, first, (0,))


@v.inlined
def _piece_sum(pieces: Array, piece: int, block_id: int, offset: int) -> np.int64:
    """The piece's share of the slot's checksum."""
    entry = _latest_entry(pieces, piece, offset)
    if (entry + 1) * pieces[piece, SLOTS_PER_ENTRY] != offset + 1:
        return np.int64(0)
    return keyed_sum(_address_of(pieces, piece, block_id, entry), pieces[piece, NUM_WORDS], piece * PIECE_WORDS + 1)


@v.inlined
def _sentinel(pieces: Array, num_layers: int, block_id: int, offset: int) -> np.int32:
    total = np.int64(0)
    for piece in range(num_layers):
        entry = _latest_entry(pieces, piece, offset)
        if entry < 0:
            continue
        address = _address_of(pieces, piece, block_id, entry)
        if pieces[piece, NUM_WORDS] >= SENTINEL_WORDS:  # A constant count needs no loop, so more reads are in flight.
            total += keyed_sum(address, SENTINEL_WORDS, piece * PIECE_WORDS + 1)
        else:
            total += keyed_sum(address, pieces[piece, NUM_WORDS], piece * PIECE_WORDS + 1)
    return np.int32(total ^ (total >> 32))


@v.inlined
def _prefetch_sentinel(pieces: Array, num_layers: int, block_id: int, offset: int) -> None:
    for piece in range(num_layers):
        _prefetch(_address_of(pieces, piece, block_id, _latest_entry(pieces, piece, offset)), SENTINEL_WORDS)


@v.serial
def _record(content_fields: Arrays, slots: Array) -> None:
    """It is serial: a slot costs a thousandth of what computing it did."""
    contents: Any = Contents(*content_fields)
    pieces = contents.pieces
    for slot in slots:
        block_id, offset = divmod(slot, contents.block_size)
        if not NULL_BLOCK < block_id < len(contents.owners):
            continue
        for piece in range(len(pieces)):  # The rows lie far apart, and the forward pass has pushed them out of L2.
            entry = _latest_entry(pieces, piece, offset)
            _prefetch(_address_of(pieces, piece, block_id, entry), pieces[piece, NUM_WORDS])
        checksum = np.int64(0)
        for piece in range(len(pieces)):
            checksum += _piece_sum(pieces, piece, block_id, offset)
        contents.checksums[block_id, offset] = checksum
        contents.sentinels[block_id, offset] = _sentinel(pieces, contents.num_layers, block_id, offset)
        contents.lengths[block_id] = max(contents.lengths[block_id], offset + 1)


@v.serial
def _has_changed(content_fields: Arrays, block_id: int, tag: int) -> bool:
    """It takes each piece through all the slots, which is the order of the bytes in memory."""
    contents: Any = Contents(*content_fields)
    if contents.owners[block_id] != tag:
        return False
    pieces = contents.pieces
    remainders = contents.checksums[block_id, : contents.lengths[block_id]].copy()
    for piece in range(len(pieces)):
        for offset in range(len(remainders)):
            remainders[offset] -= _piece_sum(pieces, piece, block_id, offset)
    return bool(remainders.any())


@v.threaded
def _verify(content_fields: Arrays, block_ids: Array, tags: Array, changed: Array) -> None:
    for item in numba.prange(len(block_ids)):
        if _has_changed(content_fields, block_ids[item], tags[item]):
            changed[item] = tags[item]


@v.serial
def _check_request(
    content_fields: Arrays,
    record_arrays: Arrays,
    geometry_fields: Integers,
    input_arrays: Arrays,
    findings: Array,
    request: int,
) -> None:
    contents = Contents(*content_fields)
    records = Records(*record_arrays)
    geometry = Geometry(*geometry_fields)
    inputs = GroupInputs(*input_arrays)
    first_written = findings[request, FIRST_WRITTEN]
    first_read = first_read_of(geometry, first_written)
    if first_read == first_written:
        return

    # As in `Geometry.num_on_rank`.
    interleave = geometry.cp_interleave
    num_periods, into_period = divmod(first_written, interleave * geometry.cp_size)
    num_old_slots = num_periods * interleave + min(max(into_period - geometry.cp_rank * interleave, 0), interleave)

    block_size = geometry.block_size
    span = block_size * geometry.cp_size
    expected = records.expected[inputs.rows[request]]
    end_index = min(v.ceil_div(num_old_slots, block_size), inputs.block_table.shape[1])
    for block_index in range(first_read // span, end_index):
        if block_index + 2 < end_index:  # A prefetch of a wild address does no harm.
            later_id = np.int64(inputs.block_table[request, block_index + 2])
            _prefetch_sentinel(contents.pieces, contents.num_layers, later_id, block_size - 1)
        block_id = np.int64(inputs.block_table[request, block_index])
        if not NULL_BLOCK < block_id < len(records.owners) or records.owners[block_id] != expected[block_index]:
            continue
        offset = min(num_old_slots - block_index * block_size, block_size) - 1
        if contents.sentinels[block_id, offset] != _sentinel(contents.pieces, contents.num_layers, block_id, offset):
            position = min((block_index + 1) * span, first_written) - 1
            findings[request, CODE] = min(findings[request, CODE], encode(position, Rule.OVERWRITE.value, block_id))
            return


@v.threaded
def _check_sentinels(
    content_fields: Arrays, record_arrays: Arrays, geometry_fields: Integers, input_arrays: Arrays, findings: Array
) -> None:
    """A task is one request."""
    for request in numba.prange(len(findings)):
        _check_request(content_fields, record_arrays, geometry_fields, input_arrays, findings, np.int64(request))


def operand(contents: Contents) -> Arrays:
    """The same memory, as the plain tuple of numpy arrays that the functions below take."""
    return tuple(field.numpy() if isinstance(field, torch.Tensor) else field for field in contents)


def record(contents: Arrays, slots: torch.Tensor | Array) -> None:
    _record(contents, np.asarray(slots))


def verify(contents: Arrays, block_ids: torch.Tensor, tags: torch.Tensor, changed: torch.Tensor) -> None:
    _verify(contents, block_ids.numpy(), tags.numpy(), changed.numpy())


def check_sentinels(contents: Arrays, records: Arrays, geometry: Geometry, inputs: Arrays, findings: Array) -> None:
    _check_sentinels(contents, records, tuple(geometry), inputs, findings)
