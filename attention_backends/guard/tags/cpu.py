"""The guard's rules on the CPU. reference.py says what each kernel does, and records.py gives the shapes.

A tag is compared once for each block, and the block's stamps in one vector loop.

numba is quickest to dispatch on plain tuples. So `Records`, `Geometry` and `GroupInputs` arrive as such, and a kernel
gives their fields their names again.
"""

from typing import Any

import numba
import numpy as np
import torch

from attention_backends.guard.findings import (
    BLOCK_MASK,
    BLOCKS_READ,
    CLEAN,
    CODE,
    FIRST_WRITTEN,
    POSITION_SHIFT,
    RULE_SHIFT,
)
from attention_backends.guard.geometry import NULL_BLOCK, Geometry
from attention_backends.guard.records import (
    NO_TAG,
    POISONED,
    STAMP_MIX_1,
    STAMP_MIX_2,
    GroupInputs,
    Operands,
    Records,
)
from attention_backends.guard.rules import Rule
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.vectors import Array

Arrays = tuple[Any, ...]  # The fields of a `Records` or a `GroupInputs`, as numpy arrays.
Integers = tuple[int, ...]

_NO_RULE = -1


@v.inlined
def _stamp_of(tag: int, position: int, token: int) -> np.int32:
    mixed = ((position << 32) + token + 1) * STAMP_MIX_1
    mixed = (mixed ^ (mixed >> 32)) * STAMP_MIX_2
    return np.int32((mixed >> 32) ^ tag)


@v.inlined
def _is_stamp_of(stamp: int, tag: int, position: int, token: int) -> bool:
    """Whether the slot was written for these, or loaded under this tag."""
    return (stamp == _stamp_of(tag, position, token)) | (stamp == np.int32(tag))


@v.inlined
def encode(position: int, rule: int, block_id: int) -> int:
    return (position << POSITION_SHIFT) | (rule << RULE_SHIFT) | (block_id & BLOCK_MASK)


@v.inlined
def _entry(row: Array, index: int) -> int:
    """0 outside the row, which is both NO_TAG and NULL_BLOCK."""
    return row[index] if 0 <= index < len(row) else 0


@v.serial
def _stamp(record_arrays: Arrays, geometry_fields: Integers, input_arrays: Arrays, findings: Array) -> None:
    """stamps[slot] = stamp_of(expected tag, position, token), for each token of the step."""
    records = Records(*record_arrays)
    geometry = Geometry(*geometry_fields)
    inputs = GroupInputs(*input_arrays)
    span = geometry.block_size * geometry.cp_size

    for request, row in enumerate(inputs.rows):
        begin = inputs.query_start_loc[request]
        end = inputs.query_start_loc[request + 1]
        first_written = inputs.seq_lens[request] - (end - begin)
        findings[request, CODE] = CLEAN
        findings[request, FIRST_WRITTEN] = first_written
        findings[request, BLOCKS_READ] = 0

        for token_index in range(begin, end):
            block_id, offset = divmod(int(inputs.slots[token_index]), geometry.block_size)
            if not NULL_BLOCK < block_id < len(records.owners):
                continue
            position = first_written + token_index - begin
            tag = abs(_entry(records.expected[row], position // span))  # The tag itself, even after a false hit.
            records.stamps[block_id, offset] = _stamp_of(tag, position, inputs.input_ids[token_index])
            records.lengths[block_id] = 0
            if records.owners[block_id] != tag:
                records.owners[block_id] = POISONED


@v.serial
def _broken_rule(expected_tag: int, owner: int) -> int:
    if expected_tag < 0:  # A false hit.
        return Rule.PREFIX.value
    if owner == POISONED:
        return Rule.POISON.value
    if owner != expected_tag or expected_tag == NO_TAG:
        return Rule.OWNER.value
    return _NO_RULE


@v.inlined
def _stamps_match(stamps: Array, tokens: Array, tag: int, first_position: int) -> bool:
    """The loop has no early exit, so that LLVM makes it a vector loop."""
    has_mismatch = False
    for i in range(len(tokens)):
        has_mismatch |= not _is_stamp_of(stamps[i], tag, first_position + i, tokens[i])
    return not has_mismatch


@v.serial
def _first_violation(
    records: Records, geometry: Geometry, row: int, block_ids: Array, first: int, tokens: Array, slots: Array
) -> int:
    """The code of the earliest violation among the positions from `first` on, or CLEAN.

    `tokens` has one entry for each of those positions. So has `slots` if this step wrote them, and none otherwise.
    """
    block_size = geometry.block_size
    end = first + len(tokens)
    is_new = len(slots) > 0
    # A run is a stretch of positions that lie side by side in one block.
    run_size = block_size if geometry.cp_size == 1 else geometry.cp_interleave

    for run in range(first // run_size, (end - 1) // run_size + 1):
        low = max(run * run_size, first)
        high = min((run + 1) * run_size, end)
        if run % geometry.cp_size != geometry.cp_rank or low >= high:
            continue
        local_position = run // geometry.cp_size * run_size + low % run_size
        block_index, first_offset = divmod(local_position, block_size)
        expected_tag = _entry(records.expected[row], block_index)
        block_id = _entry(block_ids, block_index)

        rule = _broken_rule(expected_tag, _entry(records.owners, block_id))
        if rule != _NO_RULE:
            return encode(low, rule, block_id)

        stamps = records.stamps[block_id, first_offset:]
        if not is_new and _stamps_match(stamps, tokens[low - first : high - first], expected_tag, low):
            continue
        for position in range(low, high):
            is_sound = _is_stamp_of(stamps[position - low], expected_tag, position, tokens[position - first])
            if is_new and slots[position - first] >= 0:
                is_sound &= slots[position - first] == block_id * block_size + first_offset + position - low
            if not is_sound:
                return encode(position, Rule.STAMP.value, block_id)
    return CLEAN


@v.serial
def first_read_of(geometry: Geometry, first_written: int) -> int:
    if geometry.chunk:
        return first_written - first_written % geometry.chunk
    if geometry.window:
        return max(first_written + 1 - geometry.window, 0)
    return 0


@v.serial
def _check_request(
    record_arrays: Arrays, geometry_fields: Integers, input_arrays: Arrays, findings: Array, request: int
) -> None:
    records = Records(*record_arrays)
    geometry = Geometry(*geometry_fields)
    inputs = GroupInputs(*input_arrays)

    row = inputs.rows[request]
    block_ids = inputs.block_table[request]
    begin = inputs.query_start_loc[request]
    end = inputs.query_start_loc[request + 1]
    first_written = findings[request, FIRST_WRITTEN]
    first_read = first_read_of(geometry, first_written)

    old_tokens = inputs.tokens[row, first_read:first_written]
    new_tokens = inputs.input_ids[begin:end]
    old_code = _first_violation(records, geometry, row, block_ids, first_read, old_tokens, inputs.slots[:0])
    new_code = _first_violation(records, geometry, row, block_ids, first_written, new_tokens, inputs.slots[begin:end])
    findings[request, CODE] = min(old_code, new_code)

    span = geometry.block_size * geometry.cp_size
    last_written = first_written + len(new_tokens) - 1
    findings[request, BLOCKS_READ] = last_written // span - first_read // span + 1


@v.threaded
def _check(record_arrays: Arrays, geometry_fields: Integers, input_arrays: Arrays, findings: Array) -> None:
    """findings[request, CODE] = the least code over the positions that the request read. A task is one request."""
    for request in numba.prange(len(findings)):
        _check_request(record_arrays, geometry_fields, input_arrays, findings, np.int64(request))


@v.serial
def _check_states(record_arrays: Arrays, geometry_fields: Integers, input_arrays: Arrays, findings: Array) -> None:
    """findings[request, CODE] = the least code over the blocks of the request's states."""
    records = Records(*record_arrays)
    geometry = Geometry(*geometry_fields)
    inputs = GroupInputs(*input_arrays)

    for request, row in enumerate(inputs.rows):
        seq_len = inputs.seq_lens[request]
        first_written = seq_len - (inputs.query_start_loc[request + 1] - inputs.query_start_loc[request])
        first_target = (seq_len - 1) // geometry.block_size
        source = (first_written - 1) // geometry.block_size if first_written else first_target

        code = CLEAN
        for i in range(geometry.state_blocks + 1):  # The targets, and then the source.
            block_index = first_target + i if i < geometry.state_blocks else source
            expected_tag = _entry(records.expected[row], block_index)
            block_id = _entry(inputs.block_table[request], block_index)
            if expected_tag == NO_TAG:
                is_sound = block_id == NULL_BLOCK
            else:
                is_sound = _entry(records.owners, block_id) == expected_tag
            if not is_sound:
                rule = Rule.PREFIX.value if expected_tag < 0 else Rule.OWNER.value
                code = min(code, encode(first_written, rule, block_id))

        findings[request, CODE] = code
        findings[request, FIRST_WRITTEN] = first_written
        findings[request, BLOCKS_READ] = geometry.state_blocks + (source != first_target)


def operands(records: Records, geometry: Geometry, inputs: GroupInputs, findings: torch.Tensor) -> Operands:
    """The same memory, as numpy arrays."""
    record_arrays = tuple(map(torch.Tensor.numpy, records))
    input_arrays = tuple(map(torch.Tensor.numpy, inputs))
    return Operands(record_arrays, geometry, input_arrays, findings.numpy())


def stamp(records: Arrays, geometry: Geometry, inputs: Arrays, findings: Array) -> None:
    _stamp(records, tuple(geometry), inputs, findings)


def check(records: Arrays, geometry: Geometry, inputs: Arrays, findings: Array) -> None:
    _check(records, tuple(geometry), inputs, findings)


def check_states(records: Arrays, geometry: Geometry, inputs: Arrays, findings: Array) -> None:
    _check_states(records, tuple(geometry), inputs, findings)
