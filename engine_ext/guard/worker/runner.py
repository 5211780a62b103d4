"""A mixin for vLLM's model runner, so that the guard checks the very tensors that attention is given."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from attention_backends.guard.records import GroupInputs


class AttentionInputs(NamedTuple):
    batch: Any  # vLLM's `InputBatch`.
    block_tables: tuple[torch.Tensor, ...]  # One for each cache group.
    slot_mappings: torch.Tensor  # A row for each cache group.


class RecordingRunner:
    req_states: Any
    attention_inputs: AttentionInputs | None = None
    before_forward: Callable[[], object] | None = None

    def prepare_attn(self, input_batch: Any) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
        block_tables, slot_mappings = super().prepare_attn(input_batch)  # type: ignore[misc]
        self.attention_inputs = AttentionInputs(input_batch, block_tables, slot_mappings)
        if self.before_forward is not None:
            self.before_forward()
        return block_tables, slot_mappings

    def recorded_inputs(self, groups: Iterable[int]) -> dict[int, GroupInputs]:
        """Empty if attention has been given nothing."""
        if self.attention_inputs is None:
            return {}
        batch, block_tables, slot_mappings = self.attention_inputs
        tokens = self.req_states.all_token_ids
        if not isinstance(tokens, torch.Tensor):  # The GPU's runner wraps it.
            tokens = tokens.gpu
        group_inputs = {}
        for group in groups:
            group_inputs[group] = GroupInputs(
                rows=batch.idx_mapping,
                query_start_loc=batch.query_start_loc,
                seq_lens=batch.seq_lens,
                input_ids=batch.input_ids,
                tokens=tokens,
                block_table=block_tables[group],
                slots=slot_mappings[group],
            )
        return group_inputs
