"""The requests of a step, as every attention kernel takes them."""

from typing import NamedTuple

import torch


class Batch(NamedTuple):
    query_start_loc: torch.Tensor  # int32 [requests + 1]
    seq_lens: torch.Tensor  # int32 [requests], the new tokens included
    block_table: torch.Tensor  # int32 [requests, blocks]

    def tokens_and_lengths(self) -> list[tuple[range, int]]:
        """For each request, where its new tokens lie in the batch, and its length. This waits for the device."""
        starts = self.query_start_loc.tolist()
        seq_lens = self.seq_lens.tolist()
        return [(range(starts[request], starts[request + 1]), seq_len) for request, seq_len in enumerate(seq_lens)]
