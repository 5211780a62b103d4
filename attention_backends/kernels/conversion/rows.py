"""The formats of a cache's rows.

A layer's cache is [blocks, heads, slots, row]. A row has two parts: a key and a value, or MLA's latent and its rotary
part. The cache's dtype tells how they are stored:

- bfloat16 or float16: as they are.
- `FP8`: each part is divided by one of the layer's two scales, and rounded.
- `DS_MLA`: as the bytes of vLLM's `fp8_ds_mla`. The latent comes first, in FP8. Then comes a float32 scale for each of
  its tiles, which is a power of two, and then the rotary part in BF16.
"""

from typing import NamedTuple

import torch

FP8 = torch.float8_e4m3fn
DS_MLA = torch.uint8

DS_MLA_TILE = 128  # So many values of the latent share a scale.
DS_MLA_SCALE_BYTES = 4
DS_MLA_MIN_SCALE = 1e-4  # A smaller scale is raised to this, before it is rounded up to a power of two.


class RowParts(NamedTuple):
    """Where a layer's rows divide into their two parts, and each part's scale in an `FP8` cache."""

    first_size: int  # Of the key or the latent, in values. The rest of the row is the second part.
    first_scale: float = 1.0
    second_scale: float = 1.0
