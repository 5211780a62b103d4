"""What both forms of a task of the CPU's attention share.

A task is a few tokens of one request under one key head. A row is one query head of one of those tokens, and rows are
numbered token by token. A task goes through its context a chunk at a time, with a running softmax for each row.
Each form has `start`, `add_context` and `finish`, which run in that order.
"""

from typing import Any, NamedTuple

import numpy as np

from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.vectors import ONE, WIDE, Array, Offsets

# numba is slow to tell the type of a named tuple, which matters in decode. So one goes into a kernel as a plain tuple,
# and gets its names back there.
Fields = tuple[Any, ...]

NO_WINDOW = 1 << 40
CHUNK = 32  # Positions widened to float32 at a time. They stay in L1 for all of a task's rows.
LOWEST_SCORE = np.float32(-1e30)  # It is finite, so that a row that has seen nothing yet makes no NaN.
REGISTERS_FOR_64 = tuple(range(0, 64, WIDE))  # The offsets of the registers that hold 64 channels.

_REGISTERS_FOR_16 = tuple(range(0, 16, WIDE))
_PREFETCH_BLOCKS = 3  # How far ahead of the block being read.
_TASK_TOKENS = 32

# A run is up to _TASK_TOKENS new tokens of one request. It makes a task under each key head. These are the columns of
# the table of runs.
_REQUEST, _FIRST_TOKEN, _NUM_TOKENS, _FIRST_POSITION, _NUM_COLUMNS = range(5)


class Layout(NamedTuple):
    """The cache's shape and strides, in elements."""

    num_blocks: int
    kv_heads: int
    block_size: int
    slot_size: int  # A key and then its value. A key that fills its slot, as MLA's does, begins with the value.
    block_stride: int
    head_stride: int
    slot_stride: int


class Sizes(NamedTuple):
    group: int  # Query heads for each key head.
    key: int
    value: int
    window: int  # The positions that a row sees, its own included.


class Scales(NamedTuple):
    scores: float
    values: float
    soft_cap: float  # It is 0 for no cap.
    sinks: Array  # float32 [heads], or empty.


class Task(NamedTuple):
    kv_head: int
    first_token: int  # In the batch.
    num_tokens: int
    first_position: int  # Of the first token, in its request.


@v.serial
def cut_into_runs(query_start_loc: Array, seq_lens: Array) -> Array:
    """int64 [runs, _NUM_COLUMNS]."""
    num_requests = len(seq_lens)
    max_runs = num_requests + query_start_loc[num_requests] // _TASK_TOKENS
    runs = np.empty((max_runs, _NUM_COLUMNS), np.int64)
    num_runs = 0
    for request in range(num_requests):
        end = query_start_loc[request + 1]
        for token in range(query_start_loc[request], end, _TASK_TOKENS):
            runs[num_runs, _REQUEST] = request
            runs[num_runs, _FIRST_TOKEN] = token
            runs[num_runs, _NUM_TOKENS] = min(_TASK_TOKENS, end - token)
            runs[num_runs, _FIRST_POSITION] = seq_lens[request] - (end - token)
            num_runs += 1
    return runs[:num_runs]


@v.inlined
def task_and_request(runs: Array, task_id: int, kv_heads: int) -> tuple[Task, int]:
    run = runs[task_id // kv_heads]
    return Task(task_id % kv_heads, run[_FIRST_TOKEN], run[_NUM_TOKENS], run[_FIRST_POSITION]), run[_REQUEST]


@v.inlined
def aligned_zeros(count: int) -> Array:
    """float32 zeros that begin a cache line. In numba's own arrays, each wide load would span two lines."""
    memory = np.zeros(count + 16, np.float32)
    bytes_to_next_line = -np.int64(memory.ctypes.data) % 64
    return memory[bytes_to_next_line // 4 :]


@v.inlined
def eight_offsets(step: int) -> Offsets:
    return (0, step, 2 * step, 3 * step, 4 * step, 5 * step, 6 * step, 7 * step)


@v.inlined
def index_of_row(task: Task, kv_heads: int, group: int, row: int) -> int:
    """A row's index in the query and in the output, taken as [tokens * heads, size]."""
    token = task.first_token + row // group
    return (token * kv_heads + task.kv_head) * group + row % group


@v.inlined
def sink_weight(scales: Scales, task: Task, group: int, row: int, max_score: float) -> np.float32:
    """What the row's sink, if it has one, adds to its sum of weights."""
    if len(scales.sinks) == 0:
        return np.float32(0)
    return np.exp(scales.sinks[task.kv_head * group + row % group] - max_score)


@v.inlined
def soft_capped(scores: Any, soft_cap: float) -> Any:
    """soft_cap * tanh(scores / soft_cap), if there is a cap."""
    if not soft_cap:
        return scores
    return soft_cap - 2.0 * soft_cap / (v.exp(scores * (2.0 / soft_cap)) + 1.0)


@v.inlined
def head_start(layout: Layout, block_ids: Array, kv_head: int, block_index: int) -> int:
    """Where a key head's part of one of the request's blocks begins in the cache."""
    block_id = block_ids[block_index]
    if not 0 <= block_id < layout.num_blocks:
        block_id = 0  # A wild id is for the guard to report, so it must not crash the worker.
    return block_id * layout.block_stride + kv_head * layout.head_stride


@v.inlined
def read_chunk(
    cache: Array, layout: Layout, block_ids: Array, kv_head: int, first: int, end: int, chunk: Array
) -> None:
    """Widens up to CHUNK positions, from `first` and before `end`, into `chunk`, float32 [CHUNK, slot size]."""
    block_index, first_slot = divmod(first, layout.block_size)
    last_block_index = (end - 1) // layout.block_size
    whole_64s = layout.slot_size & ~63
    remaining = min(CHUNK, end - first)
    target = 0
    while remaining:
        head_at = head_start(layout, block_ids, kv_head, block_index)
        later_block_index = min(block_index + _PREFETCH_BLOCKS, last_block_index)
        to_later_block = head_start(layout, block_ids, kv_head, later_block_index) - head_at
        num_slots = min(layout.block_size - first_slot, remaining)
        for slot in range(first_slot, first_slot + num_slots):
            source = head_at + slot * layout.slot_stride
            for channel in range(0, whole_64s, 64):
                v.prefetch(cache, source + to_later_block + channel, (0, 32))  # A 16-bit cache has two lines here.
                v.store(chunk, target + channel, ONE, v.wide_load(cache, source + channel, REGISTERS_FOR_64))
            for channel in range(whole_64s, layout.slot_size, 16):
                v.store(chunk, target + channel, ONE, v.wide_load(cache, source + channel, _REGISTERS_FOR_16))
            target += layout.slot_size
        block_index += 1
        first_slot = 0
        remaining -= num_slots
