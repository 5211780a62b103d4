"""Error-compensating rounding: GPTQ (Frantar et al., 2022), for a stack of matrices at once."""

import torch

from quant_methods.kernels.int4 import nearest_codes, signed_scales

_STRETCHES = [0.84 + 0.02 * step for step in range(16)]  # Of the signed scale, tried for each group.


def _order(moments: torch.Tensor, group_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Of the groups, and of the columns. Strong inputs go first, but a group stays together to choose its scale."""
    energy = moments.diagonal(dim1=1, dim2=2).unflatten(1, (-1, group_size))
    groups = energy.amax(-1).argsort(dim=1, descending=True, stable=True)
    within = energy.argsort(dim=2, descending=True, stable=True).take_along_dim(groups[..., None], 1)
    return groups, (groups[..., None] * group_size + within).flatten(1)


def _best_scales(group: torch.Tensor, costs: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`group` is [matrices, columns, rows], and `costs` [matrices, 1, columns] prices each column's squared error."""
    signed = signed_scales(group, 1, torch.float32)[:, None]
    scales = torch.cat([signed * stretch for stretch in _STRETCHES], 1).to(dtype).float()
    scales.masked_fill_(scales == 0, 1)
    errors = [costs @ nearest_codes(group / scale).mul_(scale).sub_(group).square_() for scale in scales.split(1, 1)]
    return scales.take_along_dim(torch.cat(errors, 1).argmin(1, keepdim=True), 1)[:, 0]


def compensated_codes(
    matrices: torch.Tensor, moments: torch.Tensor, group_size: int, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and scales for [matrices, rows, columns], given each one's positive definite second moment of inputs."""
    groups, order = _order(moments, group_size)
    # With the moments as R R^T, R upper triangular, a column's target is its weights plus a mix of earlier errors.
    backwards = torch.stack([moment[at][:, at] for moment, at in zip(moments, order.flip(1), strict=True)])
    factor = torch.linalg.cholesky(backwards).flip(1, 2)
    pivots = factor.diagonal(dim1=1, dim2=2).clone()
    mix, costs = (factor / pivots[:, None]).mT.contiguous(), pivots[:, None].square()
    errors = torch.stack([matrix.T[at] for matrix, at in zip(matrices, order, strict=True)]).float()  # Of codes of 0.
    codes, scales = torch.empty_like(errors), []
    for start in range(0, errors.shape[1], group_size):
        group = slice(start, start + group_size)
        targets = torch.baddbmm(errors[:, group], mix[:, group, :start], errors[:, :start])
        scales.append(scale := _best_scales(targets, costs[..., group], dtype))
        for column in range(start, group.stop):
            carried = mix[:, None, column, start:column] @ errors[:, start:column]
            codes[:, column] = nearest_codes((targets[:, column - start] + carried[:, 0]).div_(scale))
            errors[:, column].addcmul_(codes[:, column], scale, value=-1)
    codes = torch.stack([matrix[at].T for matrix, at in zip(codes, order.argsort(1), strict=True)])
    return codes, torch.stack(scales, 2).take_along_dim(groups.argsort(1)[:, None], 2).to(dtype)
