"""GPTQ (Frantar et al., 2022), for a stack of matrices at once.

Plain rounding minimizes the error E = W - Q in the weights. GPTQ minimizes the error in the layer's outputs, which is
trace(E H E^T), where H is the Hessian (see `hessian.py`). It rounds one column at a time, and lets each column make up
for the errors of those before it.

Write H = R R^T, with R upper triangular. The loss of one row is then a sum over its columns j:

    R[j, j]^2 * (E[j] + sum over i < j of E[i] * R[i, j] / R[j, j])^2

So column j is rounded toward a target: its weight, plus that sum over the earlier errors. This is the paper's update,
but it needs no inverse: R is the inverse of the Cholesky factor of H^-1 that the paper uses.

As in the paper, the columns go in blocks, so that all the earlier blocks' errors reach a block in one product. Here a
block is one group, whose columns share a scale.
"""

from typing import NamedTuple

import torch

from quant_methods.kernels.int4 import nearest_codes, signed_scales

# Each group tries these multiples of the scale that plain rounding would give it.
_SCALE_FACTORS = [0.84 + 0.02 * step for step in range(16)]


class _Order(NamedTuple):
    """The order in which each matrix is rounded, as indices into the stored order."""

    groups: torch.Tensor  # [matrices, groups]
    columns: torch.Tensor  # [matrices, columns]


def _activation_order(hessians: torch.Tensor, group_size: int) -> _Order:
    """The columns with the strongest inputs go first, but a group's columns stay together to choose their scale."""
    diagonal = hessians.diagonal(dim1=1, dim2=2).unflatten(1, (-1, group_size))  # [matrices, groups, group size]
    groups = diagonal.amax(-1).argsort(dim=1, descending=True, stable=True)
    within_group = diagonal.argsort(dim=2, descending=True, stable=True)
    columns = groups[..., None] * group_size + within_group.take_along_dim(groups[..., None], 1)
    return _Order(groups, columns.flatten(1))


def _upper_cholesky(hessians: torch.Tensor, column_order: torch.Tensor) -> torch.Tensor:
    """R with H = R R^T, for the Hessians in rounding order.

    torch gives only a lower triangular factor of that form. Reversing the order before and after makes it upper.
    """
    reversed_hessians = torch.stack(
        [hessian[order][:, order] for hessian, order in zip(hessians, column_order.flip(1), strict=True)]
    )
    return torch.linalg.cholesky(reversed_hessians).flip(1, 2)


def _search_scales(targets: torch.Tensor, column_costs: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """For each row of one group, the scale whose rounding costs least, as [matrices, rows].

    `targets` is [matrices, group size, rows]. `column_costs` is [matrices, 1, group size], and weighs the squared
    errors.
    """
    plain_scales = signed_scales(targets, 1, torch.float32)[:, None]
    candidates = torch.cat([plain_scales * factor for factor in _SCALE_FACTORS], 1)  # [matrices, candidates, rows]
    candidates = candidates.to(dtype).float()  # They are judged as they will be stored.
    candidates.masked_fill_(candidates == 0, 1)
    losses = []
    for scales in candidates.split(1, dim=1):
        squared_errors = nearest_codes(targets / scales).mul_(scales).sub_(targets).square_()
        losses.append(column_costs @ squared_errors)
    best = torch.cat(losses, 1).argmin(1, keepdim=True)
    return candidates.take_along_dim(best, 1)[:, 0]


def gptq_round(
    matrices: torch.Tensor, hessians: torch.Tensor, group_size: int, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the codes, as float32 [matrices, rows, columns], and the scales, as `dtype` [matrices, rows, groups].

    `matrices` is [matrices, rows, columns]. `hessians` is [matrices, columns, columns], and must be positive definite.
    """
    num_columns = matrices.shape[2]
    assert num_columns % group_size == 0

    order = _activation_order(hessians, group_size)
    factor = _upper_cholesky(hessians, order.columns)
    pivots = factor.diagonal(dim1=1, dim2=2).clone()
    error_feedback = (factor / pivots[:, None]).mT.contiguous()  # At [matrix, j, i], it has R[i, j] / R[j, j].
    column_costs = pivots[:, None].square()

    # `errors` and `codes` are [matrices, columns, rows], in rounding order. Until a column is rounded, its code counts
    # as 0, so its error is its weights.
    errors = torch.stack([matrix.T[columns] for matrix, columns in zip(matrices, order.columns, strict=True)]).float()
    codes = torch.empty_like(errors)
    block_scales = []
    for start in range(0, num_columns, group_size):
        block = slice(start, start + group_size)
        targets = torch.baddbmm(errors[:, block], error_feedback[:, block, :start], errors[:, :start])
        scales = _search_scales(targets, column_costs[..., block], dtype)
        block_scales.append(scales)
        for column in range(block.start, block.stop):
            feedback_in_block = error_feedback[:, None, column, start:column] @ errors[:, start:column]
            target = targets[:, column - start] + feedback_in_block[:, 0]
            codes[:, column] = nearest_codes(target.div_(scales))
            errors[:, column].addcmul_(codes[:, column], scales, value=-1)

    # Both go back to the stored order.
    column_places = order.columns.argsort(1)
    group_places = order.groups.argsort(1)
    codes = torch.stack([matrix[places].T for matrix, places in zip(codes, column_places, strict=True)])
    scales = torch.stack(block_scales, 2).take_along_dim(group_places[:, None], 2)
    return codes, scales.to(dtype)
