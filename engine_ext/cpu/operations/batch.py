"""The runner's bookkeeping. `rows` gives each batched request's row in the tables that outlive the step."""

from collections.abc import Iterator

import numpy as np
import torch

from engine_ext.cpu.operations.register import operation


def _queries(rows: np.ndarray, query_start_loc: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """Each request's row, and where its tokens begin and end in the batch."""
    bounds = query_start_loc[: len(rows) + 1].tolist()
    return zip(rows.tolist(), bounds[:-1], bounds[1:], strict=True)


@operation
def gather_block_table_cpu(
    table: np.ndarray, out: np.ndarray, rows: np.ndarray, num_blocks: np.ndarray, padded_rows: int
) -> None:
    """The caller has zeroed `out`."""
    for request, (row, count) in enumerate(zip(rows.tolist(), num_blocks[rows].tolist(), strict=True)):
        out[request, :count] = table[row, :count]


@operation
def compute_slot_mapping_cpu(
    table: np.ndarray,
    slots: np.ndarray,
    rows: np.ndarray,
    query_start_loc: np.ndarray,
    positions: np.ndarray,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    slots.fill(padding)
    if enabled:
        token_rows = np.repeat(rows, np.diff(query_start_loc[: len(rows) + 1]))
        index, offset = np.divmod(positions[: len(token_rows)], block_size)
        slots[: len(token_rows)] = table[token_rows, index] * np.int64(block_size) + offset


@operation
def prepare_prefill_inputs_cpu(
    input_ids: np.ndarray,
    next_tokens: np.ndarray,
    rows: np.ndarray,
    query_start_loc: np.ndarray,
    tokens: np.ndarray,
    prefill_lens: np.ndarray,
    computed: np.ndarray,
) -> None:
    for row, begin, end in _queries(rows, query_start_loc):
        if remaining := max(prefill_lens[row] - computed[row], 0):
            upcoming = tokens[row, computed[row] :]
            input_ids[begin:end] = upcoming[: end - begin]
            next_tokens[0, row] = upcoming[end - begin] if end - begin < remaining else 0


@operation
def prepare_pos_seq_lens_cpu(
    rows: np.ndarray, query_start_loc: np.ndarray, computed: np.ndarray, positions: np.ndarray, seq_lens: np.ndarray
) -> None:
    bounds = query_start_loc[: len(rows) + 1]
    counts = np.diff(bounds)
    seq_lens.fill(0)
    seq_lens[: len(rows)] = computed[rows] + counts
    positions[: bounds[-1]] = np.arange(bounds[-1]) + np.repeat(computed[rows] - bounds[:-1], counts)


@operation
def prepare_mrope_positions_cpu(
    positions: np.ndarray,
    prefill_positions: np.ndarray,
    deltas: np.ndarray,
    rows: np.ndarray,
    query_start_loc: np.ndarray,
    prefill_lens: np.ndarray,
    computed: np.ndarray,
) -> None:
    by_row = prefill_positions.reshape(len(deltas), len(positions), -1)
    for row, begin, end in _queries(rows, query_start_loc):
        plain = computed[row] + np.arange(end - begin)
        positions[:, begin:end] = by_row[row][:, plain] if plain[0] < prefill_lens[row] else plain + deltas[row]


@operation
def combine_sampled_and_draft_tokens_cpu(
    input_ids: np.ndarray,
    rows: np.ndarray,
    last_sampled: np.ndarray,
    query_start_loc: np.ndarray,
    seq_lens: np.ndarray,
    prefill_lens: np.ndarray,
    drafts: np.ndarray,
    cu_num_logits: np.ndarray,
    num_logits: int,
    sampled_per_step: int,
) -> torch.Tensor:
    """Returns where the logits are taken. This runner never has drafts."""
    last = query_start_loc[1 : len(rows) + 1].astype(np.int64) - 1
    if sampled_per_step:
        decoding = seq_lens[: len(rows)] > prefill_lens[rows]
        input_ids[last[decoding]] = last_sampled[rows[decoding], 0]
    return torch.from_numpy(last)


@operation
def post_update_cpu(
    rows: np.ndarray,
    computed: np.ndarray,
    last_sampled: np.ndarray,
    token_counts: np.ndarray | None,
    sampled: np.ndarray,
    num_sampled: np.ndarray,
    num_rejected: np.ndarray,
    query_start_loc: np.ndarray | None,
    tokens: np.ndarray,
    total_lens: np.ndarray,
) -> None:
    live = rows >= 0
    fed = 0 if query_start_loc is None else np.diff(query_start_loc[: len(rows) + 1])
    computed[rows[live]] += (fed - num_rejected)[live]
    for column in range(sampled.shape[1]):
        chosen = live & (num_sampled > column)
        at, new = rows[chosen], sampled[chosen, column]
        tokens[at, total_lens[at]] = last_sampled[at, 0] = new
        total_lens[at] += 1
        if token_counts is not None:
            token_counts[at, new] += 1


@operation
def get_prompt_logprobs_token_ids_cpu(
    num_tokens: int, query_start_loc: np.ndarray, rows: np.ndarray, computed: np.ndarray, tokens: np.ndarray
) -> torch.Tensor:
    """The token that follows each of the batch's tokens."""
    targets = np.zeros(num_tokens, np.int64)
    for row, begin, end in _queries(rows, query_start_loc):
        targets[begin:end] = tokens[row].take(computed[row] + 1 + np.arange(end - begin), mode="clip")
    return torch.from_numpy(targets)
