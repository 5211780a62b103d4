"""The Hessian that GPTQ needs for one matrix of an expert.

For a matrix with the inputs x, it is the sum of w x x^T over the tokens, where w is the router's weight for the token.
GPTQ's codes do not depend on its scale, so it is normalized.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from quant_methods.offline.calibration.experts import TokenChunk
from quant_methods.offline.checkpoint.weights import require_finite

_PRIOR_TOKENS_PER_COLUMN = 1  # The prior counts as much as this many tokens for each column of the matrix.
_NUM_STRIPS = 4  # A Hessian is symmetric, and four strips cover its triangle with five eighths of the products.
_EPSILON = 1e-30  # It keeps an expert without tokens from a division by zero.


class Damping(NamedTuple):
    """What is added to the diagonal, so that GPTQ trusts the data less."""

    uniform: float  # As a share of the diagonal's mean.
    by_column: float = 0  # As a share of each entry, which weakens the correlations of the strongest columns too.


def _add_to_upper_triangle(hessian: torch.Tensor, inputs: torch.Tensor) -> None:
    """Adds inputs^T inputs. Below the diagonal, the result is incomplete."""
    num_columns = len(hessian)
    strip_size = math.ceil(num_columns / _NUM_STRIPS)
    previous_precision = torch.get_float32_matmul_precision()
    # The inputs had 16 bits, so their products may too. The sums stay in float32.
    torch.set_float32_matmul_precision("medium")
    try:
        for start in range(0, num_columns, strip_size):
            strip = slice(start, start + strip_size)
            hessian[strip, start:].addmm_(inputs[:, strip].T, inputs[:, start:])
    finally:
        torch.set_float32_matmul_precision(previous_precision)


def estimate_hessian(
    inputs_at: Callable[[torch.Tensor], torch.Tensor], chunks: list[TokenChunk], prior: torch.Tensor, damping: Damping
) -> torch.Tensor:
    """The Hessian, as [columns, columns]. The fewer the tokens, the closer it is to `prior`.

    `inputs_at` takes the tokens' indices, and gives their inputs as a new [tokens, columns] tensor. Before `damping` is
    added to the diagonal, the diagonal's mean is 1, as the prior's must be.
    """
    hessian = torch.zeros_like(prior)
    for chunk in chunks:
        weighted_inputs = inputs_at(chunk.indices).float().mul_(chunk.router_weights.sqrt()[:, None])
        _add_to_upper_triangle(hessian, weighted_inputs)
    hessian = hessian.triu().add_(hessian.triu(1).T)
    require_finite(hessian)
    hessian = hessian / (hessian.diagonal().mean() + _EPSILON)

    # This many tokens of equal weight would give as good an estimate (Kish's effective sample size).
    router_weights = torch.cat([chunk.router_weights for chunk in chunks])
    effective_tokens = router_weights.sum() ** 2 / (router_weights.square().sum() + _EPSILON)
    prior_tokens = _PRIOR_TOKENS_PER_COLUMN * len(prior)
    hessian = torch.lerp(prior, hessian, effective_tokens / (effective_tokens + prior_tokens))

    hessian.diagonal().mul_(1 + damping.by_column).add_(damping.uniform)
    return hessian
