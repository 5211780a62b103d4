"""The requests of a step, as every attention kernel takes them."""

from typing import NamedTuple

import torch


class Batch(NamedTuple):
    query_start_loc: torch.Tensor  # int32 [requests + 1]
    seq_lens: torch.Tensor  # int32 [requests], the new tokens included
    block_table: torch.Tensor  # int32 [requests, blocks]
