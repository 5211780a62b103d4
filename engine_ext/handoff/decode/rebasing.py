"""Moves arrived blocks from the prefill pool's fit into this pool's.

Pools on two nodes each fit their own cache, and the two fits differ, if only in their last bits. A key is cached as
(key - mean) @ key_matrix, so for each head

    ours = theirs @ (their matrix)^-1 @ (our matrix) + (their mean - our mean) @ (our matrix)

This is exact, but for a second rounding to FP8.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from vllm.model_executor.models.utils import extract_layer_index

from attention_backends.kernels.e4m3 import to_fp8
from engine_ext.handoff.layers import TransferLayer
from quant_methods.offline.calibration.file import LayerCalibration

_ELEMENTS_AT_ONCE = 1 << 23  # The cache has taken nearly all the memory, so the float32 copies must be small.


class Rebasing(NamedTuple):
    """For one layer, and this rank's heads. The tensors are float32."""

    key_matrix: torch.Tensor  # [heads, head size, head size]
    key_shift: torch.Tensor  # [heads, 1, head size]
    value_factor: float


def _as_applied(fit: LayerCalibration, heads: range, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The means and the matrices as a layer has them, which is rounded to the model's dtype."""
    if fit.key_mean is None or fit.key_matrix is None:
        raise ValueError("a layer has no transform of its keys")
    own_heads = slice(heads.start, heads.stop)
    return fit.key_mean[own_heads, None].to(dtype).double(), fit.key_matrix[own_heads].to(dtype).double()


def rebasings(
    theirs: Mapping[int, LayerCalibration],
    ours: Mapping[int, LayerCalibration],
    layers: Mapping[str, TransferLayer],
    dtype: torch.dtype,
    device: torch.device,
) -> dict[str, Rebasing]:
    """`layers` are this rank's fitted ones, by name."""
    by_name = {}
    for name, layer in layers.items():
        index = extract_layer_index(name)
        their_mean, their_matrix = _as_applied(theirs[index], layer.heads, dtype)
        our_mean, our_matrix = _as_applied(ours[index], layer.heads, dtype)
        _, _, their_value_scale = theirs[index].scales.tolist()
        _, _, our_value_scale = ours[index].scales.tolist()
        by_name[name] = Rebasing(
            key_matrix=torch.linalg.solve(their_matrix, our_matrix).to(device, torch.float32),
            key_shift=((their_mean - our_mean) @ our_matrix).to(device, torch.float32),
            value_factor=their_value_scale / our_value_scale,
        )
    return by_name


def rebase(cache: torch.Tensor, block_ids: torch.Tensor, rebasing: Rebasing) -> None:
    """`cache` is FP8 [blocks, heads, slots, key and value]."""
    head_size = rebasing.key_matrix.shape[1]
    cache_bytes = cache.view(torch.uint8)  # torch cannot index FP8 on every device.
    for some_ids in block_ids.split(max(_ELEMENTS_AT_ONCE // cache[0].numel(), 1)):
        rows = cache_bytes[some_ids].view(cache.dtype).float()
        rows[..., :head_size] = rows[..., :head_size] @ rebasing.key_matrix + rebasing.key_shift
        rows[..., head_size:] *= rebasing.value_factor
        cache_bytes[some_ids] = to_fp8(rows).view(torch.uint8)
