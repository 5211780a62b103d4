"""What an expert computes around its two products."""

import math
from typing import Literal, NamedTuple

import torch

Function = Literal["silu", "gelu", "gelu_tanh", "relu2"]


class Activation(NamedTuple):
    """With a gate, it is function(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset). Without, function(up)."""

    function: Function = "silu"
    is_gated: bool = True
    is_interleaved: bool = False  # The rows of w13 are a gate's and an up's in turn, and not all the gates first.
    limit: float = math.inf
    limits_the_result: bool = False  # The gate's limit applies after the function.
    slope: float = 1.0  # SiLU is x * sigmoid(slope * x).
    up_offset: float = 0.0


SWIGLU = Activation()


class Biases(NamedTuple):
    w13: torch.Tensor  # [experts, rows of w13]
    w2: torch.Tensor  # [experts, hidden]
