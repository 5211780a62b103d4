"""The guard's rules on the CPU. Tags are compared once for each page, and its stamps in one vector loop."""

import numba
import numpy as np
import torch

from attention_backends.kernels.tags.reference import CLEAN, POISON, Geometry, Records, Rule, Step
from quant_methods.kernels import vectors as v
from quant_methods.kernels.vectors import Array

_PREFIX, _POISON, _OWNER, _STAMP = map(int, Rule)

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
    (owners, stamps, expected), (block_size, _, _, cp_size, _, _) = records, geometry
    rows, query_start_loc, seq_lens, input_ids, _, _, slots = step
    for request, row in enumerate(rows):
        begin, end = query_start_loc[request], query_start_loc[request + 1]
        start = seq_lens[request] - (end - begin)
        verdicts[request, 0], verdicts[request, 1] = CLEAN, start
        for at in range(begin, end):
            position, (page, offset) = start + at - begin, divmod(slots[at], block_size)
            if 0 < page < len(owners):
                tag = abs(_entry(expected[row], position // (block_size * cp_size)))
                stamps[page, offset] = _stamp_of(tag, position, input_ids[at])
                if owners[page] != tag:
                    owners[page] = POISON


@v.inlined
def _intact(stamps: Array, tokens: Array, tag: int, position: int) -> bool:
    differences = np.int32(0)
    for i in range(len(tokens)):
        differences |= stamps[i] ^ _stamp_of(tag, position + i, tokens[i])
    return bool(differences == 0)


@v.serial
def _first_violation(
    records: Arrays, geometry: tuple[int, ...], row: int, table: Array, tokens: Array, first: int
) -> int:
    """`tokens` belong to the positions from `first` on."""
    (owners, stamps, expected), (block_size, _, _, cp_size, cp_rank, interleave) = records, geometry
    run_size = block_size if cp_size == 1 else interleave  # Positions that lie side by side in one page.
    for run in range(first // run_size, (first + len(tokens) - 1) // run_size + 1):
        low, high = max(run * run_size, first), min((run + 1) * run_size, first + len(tokens))
        if run % cp_size != cp_rank or low >= high:
            continue
        index, offset = divmod(run // cp_size * run_size + low % run_size, block_size)
        tag, page = _entry(expected[row], index), _entry(table, index)
        owner = _entry(owners, page)
        if tag <= 0 or owner != tag:
            rule = _PREFIX if tag < 0 else _POISON if owner == POISON else _OWNER
            return low << 34 | rule << 32 | page & 0xFFFFFFFF
        if not _intact(stamps[page, offset:], tokens[low - first : high - first], tag, low):
            for position in range(low, high):
                if stamps[page, offset + position - low] != _stamp_of(tag, position, tokens[position - first]):
                    return position << 34 | _STAMP << 32 | page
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
    verdicts: Array,
) -> None:
    (owners, stamps, expected), (_, window, chunk, _, _, _) = records, geometry
    for request in numba.prange(len(rows)):
        row, start, table = rows[request], verdicts[request, 1], block_table[request]
        first = start - start % chunk if chunk else max(start + 1 - window, 0) if window else 0
        fresh = input_ids[query_start_loc[request] : query_start_loc[request + 1]]
        verdicts[request, 0] = min(
            _first_violation((owners, stamps, expected), geometry, row, table, tokens[row, first:start], first),
            _first_violation((owners, stamps, expected), geometry, row, table, fresh, start),
        )


def _arrays(tensors: tuple[torch.Tensor, ...]) -> Arrays:
    return tuple(tensor.numpy() for tensor in tensors)


def stamp(records: Records, geometry: Geometry, step: Step, verdicts: torch.Tensor) -> None:
    _stamp(_arrays(records[:3]), tuple(geometry), _arrays(step), verdicts.numpy())


def check(records: Records, geometry: Geometry, step: Step, verdicts: torch.Tensor) -> None:
    read = (step.rows, step.query_start_loc, step.input_ids, step.tokens, step.block_table, verdicts)
    _check(_arrays(records[:3]), tuple(geometry), *_arrays(read))
