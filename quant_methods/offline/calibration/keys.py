"""Fits the key transform: the centring, balancing and rotation of keys that lets FP8 change attention's output least.

FP8 errs in proportion to a number's size, so a score errs by the product of the query's and the key's sizes. Both are
measured where a score matters: most keys get almost no attention, and a few, such as the first, get much of it. So each
query and each key has an importance, which is how far a change in its scores moves the output.

For each key head, with the queries q, the centred keys k and their importances w:

    Hq = mean(w q q^T) = Lq Lq^T      The Hessian of the scores' squared error in a key, and its Cholesky factor.
    Hk = mean(w k k^T) = Lk Lk^T      The same, in a query.
    Lq^T Lk = U S V^T                 A singular value decomposition.
    key_matrix = Lq U S^(-1/2) R      R is a rotation.
    query_matrix = key_matrix^(-T)

Before R, this makes both Hessians equal to S, which gives the least product of sizes. R then spreads the large channels
over all the others.
"""

import math
from typing import NamedTuple

import torch

from quant_methods.offline.calibration.file import LayerCalibration
from quant_methods.offline.checkpoint.weights import require_finite

_BASE_IMPORTANCE = 0.1  # Every token counts this much more, since other traffic attends elsewhere.
_DAMPING = 1e-3  # This share of a Hessian's mean diagonal is added to its diagonal.
_EPSILON = 1e-30  # It keeps a head that is all zeros from a division by zero.
# The largest value seen is scaled to at most this, far below e4m3's largest, which leaves room for other traffic. The
# room costs little, because e4m3 loses precision only below 2**-6.
_TARGET_ABSMAX = 448 / 32


def fp8_scale_for(absmax: float) -> float:
    """The scale is a power of two, so that dividing by it changes no digit."""
    if not absmax:
        return 1.0
    return 2.0 ** math.ceil(math.log2(absmax / _TARGET_ABSMAX))


class _Samples(NamedTuple):
    """The queries are grouped by the key head that they read."""

    queries: torch.Tensor  # [key heads, queries, head size]
    keys: torch.Tensor  # [key heads, keys, head size]
    query_importance: torch.Tensor  # [key heads, queries]
    key_importance: torch.Tensor  # [key heads, keys]


def _score_importance(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, visible: torch.Tensor, softmax_scale: float
) -> torch.Tensor:
    """The squared gradient of the output by each score of one key head, as [query heads, queries, keys].

    With the probability p of a key, that is (p * |value - output|)^2.
    """
    scores = queries @ keys.T * softmax_scale
    probabilities = scores.masked_fill_(~visible, -math.inf).softmax(-1)
    probabilities.masked_fill_(probabilities < 1e-9, 0)  # A CPU is slow with subnormal numbers.
    distances = torch.cdist(probabilities @ values, values[None])
    return distances.mul_(probabilities).square_()


def _normalized(importance: torch.Tensor) -> torch.Tensor:
    return importance / (importance.mean(1, keepdim=True) + _EPSILON) + _BASE_IMPORTANCE


def _hessian(vectors: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
    """[key heads, head size, head size], from [key heads, vectors, head size]."""
    num_vectors = importance.shape[1]
    return (vectors * importance[..., None]).mT @ vectors / num_vectors


def _damped_cholesky(hessian: torch.Tensor) -> torch.Tensor:
    """The lower triangular factor, in float64."""
    damping = _DAMPING * hessian.diagonal(dim1=1, dim2=2).mean(1) + _EPSILON
    identity = torch.eye(hessian.shape[1]).to(damping)
    return torch.linalg.cholesky(hessian.double() + damping[:, None, None] * identity)


def _hartley(size: int) -> torch.Tensor:
    """An orthogonal matrix that spreads each channel over all of them. Unlike Hadamard's, it exists at any size."""
    channels = torch.arange(size).double()
    angles = channels.outer(channels) * (2 * math.pi / size)
    return (angles.cos() + angles.sin()) / math.sqrt(size)


def _balancing_key_matrix(query_hessian: torch.Tensor, key_hessian: torch.Tensor) -> torch.Tensor:
    """Lq U S^(-1/2) R of the module's docstring, in float64."""
    query_factor = _damped_cholesky(query_hessian.cpu())  # On a GPU, a solver's workspace would outlive the fit.
    key_factor = _damped_cholesky(key_hessian.cpu())
    left_vectors, singular_values, _ = torch.linalg.svd(query_factor.mT @ key_factor)
    balancing = query_factor @ left_vectors / singular_values[:, None].sqrt()
    rotation = _hartley(key_hessian.shape[1]).to(balancing)
    return balancing @ rotation


class KeyTransformFitter:
    """Collects one GQA layer's queries and keys, one sequence at a time, and then fits the layer's calibration."""

    def __init__(self, may_centre: bool) -> None:
        self.may_centre = may_centre
        self._sequences: list[_Samples] = []
        self._value_absmax = 0.0

    @property
    def num_sequences(self) -> int:
        return len(self._sequences)

    def add(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, visible: torch.Tensor, softmax_scale: float
    ) -> None:
        """Takes one sequence, as [heads, tokens, head size]. `visible` is attention's mask, as [tokens, tokens]."""
        num_key_heads = len(key)
        query = query.unflatten(0, (num_key_heads, -1))
        query_importance = []
        key_importance = []
        for queries, keys, values in zip(query.float(), key.float(), value.float(), strict=True):
            importance = _score_importance(queries, keys, values, visible, softmax_scale)
            query_importance.append(importance.sum(2).flatten())
            key_importance.append(importance.sum((0, 1)))
        samples = _Samples(query.flatten(1, 2), key, torch.stack(query_importance), torch.stack(key_importance))
        self._sequences.append(samples)
        self._value_absmax = max(float(value.abs().max()), self._value_absmax)

    def _all_samples(self) -> _Samples:
        sequences = self._sequences
        query_importance = torch.cat([sequence.query_importance for sequence in sequences], 1)
        key_importance = torch.cat([sequence.key_importance for sequence in sequences], 1)
        require_finite(query_importance, key_importance)
        return _Samples(
            queries=torch.cat([sequence.queries for sequence in sequences], 1).float(),
            keys=torch.cat([sequence.keys for sequence in sequences], 1).float(),
            query_importance=_normalized(query_importance),
            key_importance=_normalized(key_importance),
        )

    def fit(self) -> LayerCalibration:
        queries, keys, query_importance, key_importance = self._all_samples()

        key_mean = (key_importance[:, None] @ keys)[:, 0] / key_importance.sum(1, keepdim=True)
        if not self.may_centre:
            key_mean *= 0
        keys = keys - key_mean[:, None]

        exact_key_matrix = _balancing_key_matrix(_hessian(queries, query_importance), _hessian(keys, key_importance))
        key_matrix = exact_key_matrix.to(keys)
        query_matrix = torch.linalg.inv(exact_key_matrix).mT.to(keys)

        # The cache has one key scale for all heads. So that stays 1, and each head's own goes into its matrices.
        key_absmax = (keys @ key_matrix).abs().amax((1, 2), keepdim=True)
        head_scales = torch.where(key_absmax > 0, key_absmax / _TARGET_ABSMAX, 1)
        key_matrix = key_matrix / head_scales
        query_matrix = query_matrix * head_scales

        query_absmax = float((queries @ query_matrix).abs().max())
        scales = torch.tensor([fp8_scale_for(query_absmax), 1.0, fp8_scale_for(self._value_absmax)])
        return LayerCalibration(scales, key_mean.cpu(), key_matrix.cpu(), query_matrix.cpu())
