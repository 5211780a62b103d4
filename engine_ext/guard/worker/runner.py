"""A mixin for vLLM's model runner, so that the guard checks the very tensors that attention is given."""

from collections.abc import Callable
from typing import Any

import torch


class RecordingRunner:
    # The step's input batch, and each cache group's block table and slot mapping.
    attention_inputs: tuple[Any, tuple[torch.Tensor, ...], torch.Tensor] | None = None
    before_forward: Callable[[], object] | None = None

    def prepare_attn(self, input_batch: Any) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
        block_tables, slot_mappings = super().prepare_attn(input_batch)  # type: ignore[misc]
        self.attention_inputs = input_batch, block_tables, slot_mappings
        if self.before_forward is not None:
            self.before_forward()
        return block_tables, slot_mappings
