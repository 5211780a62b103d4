"""The requests of one step, as a recurrent layer sees them."""

from typing import NamedTuple

import torch


class Sequences(NamedTuple):
    query_start_loc: torch.Tensor  # int32 [requests + 1]
    block_ids: torch.Tensor  # int64 [requests]: where each keeps its state.
    has_state: torch.Tensor  # bool [requests]. It is False in a request's first step, when the block holds anything.
