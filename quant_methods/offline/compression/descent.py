"""Coordinate descent on GPTQ's result, with the same loss: trace(E H E^T), for the errors E = W - codes * scales.

GPTQ chooses a code or a scale once, and knows only the errors of the columns before it. Here each is chosen again with
all the others known. With the residual G = E H, the best change of one row's

    code j  is  G[j] / (H[j, j] * scale), rounded to a code
    scale   is  (c . G) / (c H c^T), over its group's columns, where c is the group's codes

Neither can raise the loss.
"""

import torch

from quant_methods.kernels.int4 import nearest_codes

_SWEEPS = 2


def _descend_codes(codes: torch.Tensor, scales: torch.Tensor, residual: torch.Tensor, hessians: torch.Tensor) -> None:
    """Changes one group's `codes` and `residual`, which are [matrices, group size, rows]. `hessians` is the group's."""
    for column in range(codes.shape[1]):
        curvature = hessians[:, column, column, None]
        best = nearest_codes(codes[:, column] + residual[:, column] / (curvature * scales))
        change = (best - codes[:, column]) * scales
        codes[:, column] = best
        residual.baddbmm_(hessians[:, :, column, None], change[:, None], alpha=-1)


def _best_scales(
    codes: torch.Tensor, scales: torch.Tensor, residual: torch.Tensor, hessians: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """One group's scales as they will be stored, as float32 [matrices, rows]."""
    curvature = (codes * (hessians @ codes)).sum(1)
    best = (scales + (codes * residual).sum(1) / curvature).to(dtype).float()
    # A group of zeros has no best scale, and a scale of zero could not be divided by.
    return torch.where(best.isfinite() & (best != 0), best, scales)


def descend(
    matrices: torch.Tensor, hessians: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns better codes and scales. All the shapes and types are those of `gptq_round`."""
    dtype = scales.dtype
    group_size = codes.shape[2] // scales.shape[2]
    # From here on, rows are the last dimension.
    weights = matrices.mT.float()
    codes = codes.mT.clone(memory_format=torch.contiguous_format)
    scales = scales.mT.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    errors = (weights - codes * scales.repeat_interleave(group_size, 1)).contiguous()

    for _ in range(_SWEEPS):
        for group in range(scales.shape[1]):
            columns = slice(group * group_size, (group + 1) * group_size)
            residual = hessians[:, columns] @ errors
            within_group = hessians[:, columns, columns]
            _descend_codes(codes[:, columns], scales[:, group], residual, within_group)
            scales[:, group] = _best_scales(codes[:, columns], scales[:, group], residual, within_group, dtype)
            errors[:, columns] = weights[:, columns] - codes[:, columns] * scales[:, group, None]
    return codes.mT.contiguous(), scales.mT.contiguous().to(dtype)
