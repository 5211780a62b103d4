"""The centring, balancing and rotation of keys that lets FP8 change attention's output least.

FP8 errs in proportion to a number's size, so a score errs by the product of the query's and the key's sizes. Both
are measured where a score matters: most keys get almost no attention, and a few, such as the first, get much of it.
"""

import math

import torch

from quant_methods.offline.calibration.file import LayerCalibration
from quant_methods.offline.checkpoint.weights import require_finite

_UNWEIGHTED = 0.1  # Every token counts this much too, since other traffic attends elsewhere.
_DAMPING = 1e-3
_LARGEST = 448 / 8  # Where the largest value seen is put, at most. Precision is lost only below 2**-6.


def scale_for(largest: float) -> float:
    """A power of two, which changes no digit."""
    return 2.0 ** math.ceil(math.log2(largest / _LARGEST)) if largest else 1.0


def _moment(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (rows * weights[..., None]).mT @ rows / weights.shape[1]


def _root(moment: torch.Tensor) -> torch.Tensor:
    floor = _DAMPING * moment.diagonal(dim1=1, dim2=2).mean(1) + 1e-30
    return torch.linalg.cholesky(moment.double() + floor[:, None, None] * torch.eye(moment.shape[1]).to(floor))


def _hartley(size: int) -> torch.Tensor:
    """An orthogonal matrix that, as Hadamard's does, spreads each channel over all, but at any size."""
    angles = torch.arange(size).double().outer(torch.arange(size).double()) * (2 * math.pi / size)
    return (angles.cos() + angles.sin()) / math.sqrt(size)


class KeySamples:
    """One GQA layer's queries and keys, each with how much a change in its scores moves the output."""

    def __init__(self, may_centre: bool) -> None:
        self.may_centre, self.largest_value = may_centre, 0.0
        self.parts: list[tuple[torch.Tensor, ...]] = []

    def add(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, seen: torch.Tensor, scale: float
    ) -> None:
        """One sequence, as [heads, tokens, head size]. `seen` is [tokens, tokens]."""
        query, effects = query.unflatten(0, (len(key), -1)), []
        for queries, keys, values in zip(query.float(), key.float(), value.float(), strict=True):
            attention = (queries @ keys.T * scale).masked_fill_(~seen, -math.inf).softmax(-1)
            attention.masked_fill_(attention < 1e-9, 0)  # A CPU is slow with subnormal numbers.
            effect = torch.cdist(attention @ values, values[None]).mul_(attention).square_()
            effects.append((effect.sum(2).flatten(), effect.sum((0, 1))))
        self.parts.append((query.flatten(1, 2), key, *map(torch.stack, zip(*effects, strict=True))))
        self.largest_value = max(float(value.abs().max()), self.largest_value)

    def solve(self) -> LayerCalibration:
        queries, keys, *effects = (torch.cat(part, 1).float() for part in zip(*self.parts, strict=True))
        require_finite(*effects)
        of_queries, of_keys = (effect / (effect.mean(1, keepdim=True) + 1e-30) + _UNWEIGHTED for effect in effects)
        mean = (of_keys[:, None] @ keys)[:, 0] / of_keys.sum(1, keepdim=True) * self.may_centre
        keys = keys - mean[:, None]
        query_root, key_root = _root(_moment(queries, of_queries)), _root(_moment(keys, of_keys))
        left, sizes, _ = torch.linalg.svd(query_root.mT @ key_root)
        matrix = query_root @ left / sizes[:, None].sqrt() @ _hartley(keys.shape[2]).to(left)
        matrices = torch.linalg.inv(matrix).mT.float(), matrix.float()
        # One scale serves all heads, so each head's keys are brought to the same largest value.
        reach = (keys @ matrices[1]).abs().amax((1, 2), keepdim=True)
        reach = torch.where(reach > 0, reach / _LARGEST, 1)
        query_matrix, key_matrix = matrices[0] * reach, matrices[1] / reach
        scales = torch.tensor(
            [scale_for(float((queries @ query_matrix).abs().max())), 1.0, scale_for(self.largest_value)]
        )
        return LayerCalibration(scales, mean.cpu(), key_matrix.cpu(), query_matrix.cpu())
