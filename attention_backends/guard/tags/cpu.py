"""The guard's rules on the CPU. Tags are compared once for each block, and its stamps in one vector loop."""

from typing import Any

import numba
import numpy as np
import torch

from attention_backends.guard.tags.reference import CLEAN, CORRUPT, POISON, Geometry, Records, Rule, Step
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.vectors import Array

_PREFIX, _POISON, _OWNER, _STAMP, _CHECKSUM = map(int, Rule)

Arrays = tuple[Array, ...]


@v.inlined
def _stamp_of(tag: int, position: int, token: int) -> np.int32:
    mixed = ((position << 32) + token + 1) * 0x2545F4914F6CDD1D
    return np.int32((mixed ^ mixed >> 32) * 0x5851F42D4C957F2D >> 32 ^ tag)


@v.inlined
def _entry(row: Array, index: int) -> int:
    return row[index] if 0 <= index < len(row) else 0


@v.serial
def _stamp(records: Arrays, geometry: tuple[int, ...], step: Arrays, verdicts: Array) -> None:
    (owners, stamps, checksums, expected), (block_size, _, _, cp_size, _, _, _) = records, geometry
    rows, query_start_loc, seq_lens, input_ids, _, _, slots = step
    for request, row in enumerate(rows):
        begin, end = query_start_loc[request], query_start_loc[request + 1]
        start = seq_lens[request] - (end - begin)
        verdicts[request, 0], verdicts[request, 1], verdicts[request, 2] = CLEAN, start, 0
        for at in range(begin, end):
            position, (block, offset) = start + at - begin, divmod(slots[at], block_size)
            if 0 < block < len(owners):
                tag = abs(_entry(expected[row], position // (block_size * cp_size)))
                stamps[block, offset], checksums[block] = _stamp_of(tag, position, input_ids[at]), 0
                if owners[block] != tag:
                    owners[block] = POISON


@v.inlined
def _intact(stamps: Array, tokens: Array, tag: int, position: int) -> bool:
    differences = np.int32(0)
    for i in range(len(tokens)):
        differences |= stamps[i] ^ _stamp_of(tag, position + i, tokens[i])
    return bool(differences == 0)


@v.serial
def _first_violation(
    records: Arrays, geometry: tuple[int, ...], row: int, table: Array, tokens: Array, slots: Array, first: int
) -> int:
    """`tokens` belong to the positions from `first` on, and so do `slots` if this step wrote them."""
    (owners, stamps, expected), (block_size, _, _, cp_size, cp_rank, interleave, _) = records, geometry
    run_size = block_size if cp_size == 1 else interleave  # Positions that lie side by side in one block.
    for run in range(first // run_size, (first + len(tokens) - 1) // run_size + 1):
        low, high = max(run * run_size, first), min((run + 1) * run_size, first + len(tokens))
        if run % cp_size != cp_rank or low >= high:
            continue
        index, offset = divmod(run // cp_size * run_size + low % run_size, block_size)
        tag, block = _entry(expected[row], index), _entry(table, index)
        owner = _entry(owners, block)
        if tag <= 0 or owner != tag:
            rule = _PREFIX if tag < 0 else _POISON if owner == POISON else _CHECKSUM if owner == CORRUPT else _OWNER
            return low << 35 | rule << 32 | block & 0xFFFFFFFF
        if len(slots) or not _intact(stamps[block, offset:], tokens[low - first : high - first], tag, low):
            for position in range(low, high):
                at = offset + position - low
                strayed = len(slots) > 0 and 0 <= slots[position - first] != block * block_size + at
                if strayed or stamps[block, at] != _stamp_of(tag, position, tokens[position - first]):
                    return position << 35 | _STAMP << 32 | block
    return CLEAN


@v.threaded
def _check(
    records: Arrays,
    geometry: tuple[int, ...],
    rows: Array,
    query_start_loc: Array,
    input_ids: Array,
    tokens: Array,
    block_table: Array,
    slots: Array,
    verdicts: Array,
) -> None:
    (owners, stamps, _, expected), (block_size, window, chunk, cp_size, _, _, _) = records, geometry
    for request in numba.prange(len(rows)):
        row, start, table = rows[request], verdicts[request, 1], block_table[request]
        first = start - start % chunk if chunk else max(start + 1 - window, 0) if window else 0
        begin, end = query_start_loc[request], query_start_loc[request + 1]
        old, fresh = tokens[row, first:start], input_ids[begin:end]
        verdicts[request, 2] = (start + len(fresh) - 1) // (block_size * cp_size) - first // (block_size * cp_size) + 1
        verdicts[request, 0] = min(
            _first_violation((owners, stamps, expected), geometry, row, table, old, slots[:0], first),
            _first_violation((owners, stamps, expected), geometry, row, table, fresh, slots[begin:end], start),
        )


@v.serial
def _check_states(records: Arrays, block_size: int, states: int, step: Arrays, verdicts: Array) -> None:
    (owners, _, _, expected), (rows, query_start_loc, seq_lens, _, _, block_table, _) = records, step
    for request, row in enumerate(rows):
        start = seq_lens[request] - (query_start_loc[request + 1] - query_start_loc[request])
        last, code = (seq_lens[request] - 1) // block_size, CLEAN
        source = (start - 1) // block_size if start else last
        for i in range(states + 1):
            index = last + i if i < states else source
            tag, block = _entry(expected[row], index), _entry(block_table[request], index)
            if (_entry(owners, block) != tag) if tag else block != 0:
                code = min(code, start << 35 | _OWNER << 32 | block & 0xFFFFFFFF)
        verdicts[request, 0], verdicts[request, 1], verdicts[request, 2] = code, start, states + (source != last)


def operands(records: Records, geometry: Geometry, step: Step, verdicts: torch.Tensor) -> tuple[Any, ...]:
    """What the calls below take: plain tuples of arrays, which numba dispatches on fastest."""
    view = torch.Tensor.numpy
    return tuple(map(view, records[:4])), geometry, tuple(map(view, step)), view(verdicts)


def stamp(records: Arrays, geometry: Geometry, step: Arrays, verdicts: Array) -> None:
    _stamp(records, tuple(geometry), step, verdicts)


def check(records: Arrays, geometry: Geometry, step: Arrays, verdicts: Array) -> None:
    rows, query_start_loc, _, input_ids, tokens, block_table, slots = step
    _check(records, tuple(geometry), rows, query_start_loc, input_ids, tokens, block_table, slots, verdicts)


def check_states(records: Arrays, geometry: Geometry, step: Arrays, verdicts: Array) -> None:
    _check_states(records, geometry.block_size, geometry.states, step, verdicts)
