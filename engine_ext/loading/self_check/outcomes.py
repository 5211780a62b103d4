"""What a rank's self-check reports to the engine's core."""

from typing import Literal, NamedTuple

import torch

# MLA's prefill has a backend of its own, which vLLM chooses apart from the layer's.
Part = Literal["experts", "attention", "MLA prefill"]


class Outcome(NamedTuple):
    part: Part
    kernel: str  # As the start-up message and the option `avoid_kernels` name it.
    work: str  # What the kernel did, such as "decode".
    error: float  # Relative to plain torch.
    tolerance: float

    @property
    def is_mismatch(self) -> bool:
        return not self.error <= self.tolerance  # NaN is one too.


class Unchecked(Exception):
    """The check does not know what this layer should compute. The message completes "because"."""


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """A rank that holds none of the chosen experts expects zeros, and must give exactly those."""
    difference = (actual.double() - expected.double()).norm()
    return float(difference / expected.double().norm().clamp(min=torch.finfo(torch.float32).tiny))
