"""The runner's bookkeeping for a step.

The runner keeps each request's state in one row of several tables, such as `num_computed` and `token_ids`, which
outlive the step. These arguments recur:

    rows             [requests]      each batched request's row in those tables; vLLM calls it `idx_mapping`
    query_start_loc  [>= requests+1] where each batched request's tokens begin in the step's flat arrays
    num_computed     [rows]          the tokens that a request had computed before this step
    prefill_lens     [rows]          the tokens that a request has to prefill
    token_ids        [rows, length]  a request's prompt, and then its output
"""

from collections.abc import Iterator

import numpy as np
import torch


def _spans(rows: np.ndarray, query_start_loc: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """For each batched request: its row, and where its tokens begin and end in the batch."""
    bounds = query_start_loc[: len(rows) + 1].tolist()
    return zip(rows.tolist(), bounds[:-1], bounds[1:], strict=True)


def _query_lens(rows: np.ndarray, query_start_loc: np.ndarray) -> np.ndarray:
    return np.diff(query_start_loc[: len(rows) + 1])


def gather_block_table_cpu(
    block_table: np.ndarray, out: np.ndarray, rows: np.ndarray, num_blocks: np.ndarray, num_padded_requests: int
) -> None:
    """Copies each batched request's block ids to `out`, which the caller has zeroed."""
    counts = num_blocks[rows].tolist()
    for request, row in enumerate(rows.tolist()):
        count = counts[request]
        out[request, :count] = block_table[row, :count]


def compute_slot_mapping_cpu(
    block_table: np.ndarray,
    slot_mapping: np.ndarray,
    rows: np.ndarray,
    query_start_loc: np.ndarray,
    positions: np.ndarray,
    block_size: int,
    is_enabled: bool,
    pad_slot_id: int,
) -> None:
    """Writes each token's slot in the cache to `slot_mapping`, and pads the rest."""
    slot_mapping.fill(pad_slot_id)
    if not is_enabled:
        return
    token_rows = np.repeat(rows, _query_lens(rows, query_start_loc))
    num_tokens = len(token_rows)
    block_indices, offsets = np.divmod(positions[:num_tokens], block_size)
    block_ids = block_table[token_rows, block_indices]
    slot_mapping[:num_tokens] = block_ids * np.int64(block_size) + offsets  # The product may not fit in 32 bits.


def prepare_prefill_inputs_cpu(
    input_ids: np.ndarray,
    next_prefill_tokens: np.ndarray,
    rows: np.ndarray,
    query_start_loc: np.ndarray,
    token_ids: np.ndarray,
    prefill_lens: np.ndarray,
    num_computed: np.ndarray,
) -> None:
    """For each request in prefill, writes its chunk to `input_ids`, and notes the token after the chunk, or 0."""
    for row, begin, end in _spans(rows, query_start_loc):
        num_remaining = prefill_lens[row] - num_computed[row]
        if num_remaining <= 0:
            continue
        query_len = end - begin
        upcoming = token_ids[row, num_computed[row] :]
        input_ids[begin:end] = upcoming[:query_len]
        next_prefill_tokens[0, row] = upcoming[query_len] if query_len < num_remaining else 0


def prepare_pos_seq_lens_cpu(
    rows: np.ndarray, query_start_loc: np.ndarray, num_computed: np.ndarray, positions: np.ndarray, seq_lens: np.ndarray
) -> None:
    """Writes each token's position, and each request's length with this step's tokens."""
    bounds = query_start_loc[: len(rows) + 1]
    query_lens = np.diff(bounds)
    first_positions = num_computed[rows]
    seq_lens.fill(0)
    seq_lens[: len(rows)] = first_positions + query_lens
    # A token's position is its place in the batch, plus a shift that is the same throughout its request.
    num_tokens = bounds[-1]
    shifts = first_positions - bounds[:-1]
    positions[:num_tokens] = np.arange(num_tokens) + np.repeat(shifts, query_lens)


def prepare_mrope_positions_cpu(
    positions: np.ndarray,
    prefill_positions: np.ndarray,
    deltas: np.ndarray,
    rows: np.ndarray,
    query_start_loc: np.ndarray,
    prefill_lens: np.ndarray,
    num_computed: np.ndarray,
) -> None:
    """Writes M-RoPE's `positions`, [axes, tokens]. A prompt's are given; later ones count on from its delta."""
    num_rows = len(deltas)
    num_axes = len(positions)
    prompt_positions = prefill_positions.reshape(num_rows, num_axes, -1)
    for row, begin, end in _spans(rows, query_start_loc):
        plain_positions = num_computed[row] + np.arange(end - begin)
        if num_computed[row] < prefill_lens[row]:
            positions[:, begin:end] = prompt_positions[row][:, plain_positions]
        else:
            positions[:, begin:end] = plain_positions + deltas[row]


def combine_sampled_and_draft_tokens_cpu(
    input_ids: np.ndarray,
    rows: np.ndarray,
    last_sampled: np.ndarray,
    query_start_loc: np.ndarray,
    seq_lens: np.ndarray,
    prefill_lens: np.ndarray,
    draft_tokens: np.ndarray,
    cu_num_logits: np.ndarray,
    num_logits: int,
    num_sampled_per_step: int,
) -> torch.Tensor:
    """Writes each decoding request's last sampled token to `input_ids`. This runner never has drafts.

    Returns the place in the batch of each request's last token, which is where its logits are taken.
    """
    num_requests = len(rows)
    last_tokens = query_start_loc[1 : num_requests + 1].astype(np.int64) - 1
    if num_sampled_per_step:
        is_decoding = seq_lens[:num_requests] > prefill_lens[rows]
        input_ids[last_tokens[is_decoding]] = last_sampled[rows[is_decoding], 0]
    return torch.from_numpy(last_tokens)


def post_update_cpu(
    rows: np.ndarray,
    num_computed: np.ndarray,
    last_sampled: np.ndarray,
    token_counts: np.ndarray | None,
    sampled: np.ndarray,
    num_sampled: np.ndarray,
    num_rejected: np.ndarray,
    query_start_loc: np.ndarray | None,
    token_ids: np.ndarray,
    total_lens: np.ndarray,
) -> None:
    """After sampling, advances each request and appends its tokens from `sampled`, [requests, most tokens]."""
    is_live = rows >= 0  # A negative row marks a request to skip.
    query_lens = 0 if query_start_loc is None else _query_lens(rows, query_start_loc)
    num_accepted = query_lens - num_rejected
    num_computed[rows[is_live]] += num_accepted[is_live]

    for column in range(sampled.shape[1]):
        has_token = is_live & (num_sampled > column)
        growing_rows = rows[has_token]
        new_tokens = sampled[has_token, column]
        token_ids[growing_rows, total_lens[growing_rows]] = new_tokens
        last_sampled[growing_rows, 0] = new_tokens
        total_lens[growing_rows] += 1
        if token_counts is not None:
            token_counts[growing_rows, new_tokens] += 1


def get_prompt_logprobs_token_ids_cpu(
    num_tokens: int, query_start_loc: np.ndarray, rows: np.ndarray, num_computed: np.ndarray, token_ids: np.ndarray
) -> torch.Tensor:
    """Returns the token that follows each of the batch's tokens."""
    next_tokens = np.zeros(num_tokens, np.int64)
    for row, begin, end in _spans(rows, query_start_loc):
        next_positions = num_computed[row] + 1 + np.arange(end - begin)
        next_tokens[begin:end] = token_ids[row].take(next_positions, mode="clip")  # The last may be past the row.
    return torch.from_numpy(next_tokens)


OPERATIONS = (
    gather_block_table_cpu,
    compute_slot_mapping_cpu,
    prepare_prefill_inputs_cpu,
    prepare_pos_seq_lens_cpu,
    prepare_mrope_positions_cpu,
    combine_sampled_and_draft_tokens_cpu,
    post_update_cpu,
    get_prompt_logprobs_token_ids_cpu,
)
