"""The recurrence and its convolution on the CPU. `reference` gives the tensors' shapes."""

import numba
import numpy as np
import torch

from engine_ext.cpu.kernels.recurrence.sequences import Sequences
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.launches import launch
from quant_methods.kernels.simd.vectors import LANES, ONE, Array


def convolve(x: torch.Tensor, weight: torch.Tensor, states: torch.Tensor, sequences: Sequences) -> torch.Tensor:
    """As the reference. The requests lie end to end in `inputs`, each after the rows of its state."""
    num_requests, num_earlier = len(sequences.block_ids), states.shape[1]
    starts = sequences.query_start_loc.long()
    shifts = num_earlier * torch.arange(num_requests)
    earlier = torch.arange(num_earlier)
    first_rows = torch.arange(len(x)) + shifts.repeat_interleave(starts.diff())  # Of each token's window.

    inputs = x.new_empty(len(x) + num_requests * num_earlier, x.shape[1], dtype=torch.float32)
    stored = states[sequences.block_ids].float()
    inputs[(starts[:-1] + shifts)[:, None] + earlier] = torch.where(sequences.has_state[:, None, None], stored, 0)
    inputs[first_rows + num_earlier] = x.float()
    states[sequences.block_ids] = inputs[(starts[1:] + shifts)[:, None] + earlier].to(states.dtype)

    num_windows = len(inputs) - num_earlier
    out = inputs[:num_windows] * weight[:, 0]
    for tap in range(1, num_earlier + 1):
        out.addcmul_(inputs[tap : tap + num_windows], weight[:, tap])
    return out[first_rows]


@v.inlined
def _decay_and_recall(state: Array, row_at: int, decay: Array, key: Array, key_size: int) -> float:
    """Decays one row of a state, and returns its product with the key."""
    total = v.zeros(ONE, ONE)
    for i in range(0, key_size, LANES):
        row = v.load(state, row_at + i, ONE) * v.load(decay, i, ONE)
        v.store(state, row_at + i, ONE, row)
        total += row * v.load(key, i, ONE)
    return v.sums(total)[0]


@v.inlined
def _add_and_read(state: Array, row_at: int, update: float, key: Array, query: Array, key_size: int) -> float:
    """Adds update * key to one row of a state, and returns its product with the query."""
    total = v.zeros(ONE, ONE)
    for i in range(0, key_size, LANES):
        row = v.load(state, row_at + i, ONE) + v.load(key, i, ONE) * update
        v.store(state, row_at + i, ONE, row)
        total += row * v.load(query, i, ONE)
    return v.sums(total)[0]


@v.threaded
def _scan(
    query: Array,
    key: Array,
    value: Array,
    decay: Array,
    strength: Array,
    states: Array,
    block_stride: int,
    query_start_loc: Array,
    block_ids: Array,
    has_state: Array,
    sizes: tuple[int, int, int, int],
    has_delta_rule: bool,
    out: Array,
) -> None:
    """A task is one head of one request. It holds the state in float32 until its last token."""
    num_heads, group, value_size, key_size = sizes
    state_size = value_size * key_size
    for task in numba.prange(len(block_ids) * num_heads):
        request, head = divmod(np.int64(task), num_heads)
        stored_at = block_ids[request] * block_stride + head * state_size
        state = np.zeros(state_size, np.float32)
        if has_state[request]:
            for i in range(0, state_size, LANES):
                v.store(state, i, ONE, v.load(states, stored_at + i, ONE))

        for token in range(query_start_loc[request], query_start_loc[request + 1]):
            at = token * num_heads + head
            own_query = query[at // group * key_size :]
            own_key = key[at // group * key_size :]
            own_decay = decay[at * key_size :]
            for row in range(value_size):
                recalled = _decay_and_recall(state, row * key_size, own_decay, own_key, key_size)
                update = value[at * value_size + row]
                if has_delta_rule:
                    update -= recalled
                update *= strength[at]
                out[at * value_size + row] = _add_and_read(state, row * key_size, update, own_key, own_query, key_size)

        for i in range(0, state_size, LANES):
            v.store(states, stored_at + i, ONE, v.load(state, i, ONE))


def scan(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    decay: torch.Tensor,
    strength: torch.Tensor,
    states: torch.Tensor,
    sequences: Sequences,
    has_delta_rule: bool,
) -> torch.Tensor:
    """As the reference. `LANES` divides the key size, and each block's state is contiguous."""
    num_blocks, num_heads, value_size, key_size = states.shape
    memory = states.as_strided(((num_blocks - 1) * states.stride(0) + states[0].numel(),), (1,))
    decay = decay.expand(-1, -1, key_size)
    inputs = [x.float().contiguous() for x in (query, key, value, decay, strength)]
    sizes = (num_heads, num_heads // key.shape[1], value_size, key_size)
    out = torch.empty(value.shape, dtype=torch.float32)
    launch(_scan, *inputs, memory, states.stride(0), *sequences, sizes, has_delta_rule, out)
    return out
