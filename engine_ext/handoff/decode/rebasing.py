"""Moves arrived blocks from the prefill pool's fit into this pool's.

Pools on two nodes each fit their own cache, and the two fits differ, if only in their last bits. A key is cached as
(key - mean) @ key_matrix, so for each head

    ours = theirs @ (their matrix)^-1 @ (our matrix) + (their mean - our mean) @ (our matrix)

This is exact, but for a second rounding to the cache's format.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from vllm.model_executor.models.utils import extract_layer_index

from attention_backends.kernels.conversion.rows import FP8
from attention_backends.kernels.e4m3 import to_fp8
from attention_backends.kernels.int4 import codec
from attention_backends.kernels.int4.layout import FIRST_SLOTS, RowShape, codes_and_scales, first_rows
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


def rebase(cache: torch.Tensor, block_ids: torch.Tensor, rebasing: Rebasing, begins_prompt: bool) -> None:
    """`cache` is [blocks, heads, slots, row]: FP8, or either part of the 4-bit cache."""
    if cache.dtype == torch.uint8 and begins_prompt:
        # The first tokens are in FP16. They are moved apart, and put back after their block has been taken for codes.
        first_codes = codes_and_scales(cache)[0][:, :, :FIRST_SLOTS]
        _rebase_fp16(first_rows(cache, RowShape(rebasing.key_matrix.shape[1])), block_ids[:1], rebasing)
        rebased_first_codes = first_codes[block_ids[:1]]
        rebase(cache, block_ids, rebasing, begins_prompt=False)
        first_codes[block_ids[:1]] = rebased_first_codes
        return
    rebase_some = {FP8: _rebase_fp8, torch.float16: _rebase_fp16, torch.uint8: _rebase_packed}[cache.dtype]
    for some_ids in block_ids.split(max(_ELEMENTS_AT_ONCE // cache[0].numel(), 1)):
        rebase_some(cache, some_ids, rebasing)


def _move_keys(rows: torch.Tensor, rebasing: Rebasing) -> torch.Tensor:
    """In place, in float32 rows."""
    keys, _ = rows.chunk(2, -1)
    keys.copy_(keys @ rebasing.key_matrix + rebasing.key_shift)
    return rows


def _rebase_fp8(cache: torch.Tensor, block_ids: torch.Tensor, rebasing: Rebasing) -> None:
    cache_bytes = cache.view(torch.uint8)  # torch cannot index FP8 on every device.
    rows = _move_keys(cache_bytes[block_ids].view(cache.dtype).float(), rebasing)
    _, values = rows.chunk(2, -1)
    values *= rebasing.value_factor
    cache_bytes[block_ids] = to_fp8(rows).view(torch.uint8)


def _rebase_fp16(cache: torch.Tensor, block_ids: torch.Tensor, rebasing: Rebasing) -> None:
    cache[block_ids] = codec.to_fp16(_move_keys(cache[block_ids].float(), rebasing))


def _rebase_packed(cache: torch.Tensor, block_ids: torch.Tensor, rebasing: Rebasing) -> None:
    """The values keep their codes, which are the high bits, and their scales."""
    codes, scales = codes_and_scales(cache)
    rows = codec.decode(RowShape(codes.shape[-1]), codes[block_ids], scales[block_ids])
    keys, _ = _move_keys(rows, rebasing).chunk(2, -1)
    key_codes, key_scales = codec.round_to_4_bits(keys)
    codes[block_ids] = codes[block_ids] & 0xF0 | key_codes.view(torch.uint8) & 0x0F
    scales[block_ids, :, :, :1] = key_scales
