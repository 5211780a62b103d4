"""Calls into CPU kernels. A forward pass that reaches memory only through `launch` and torch can be replayed."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from quant_methods.kernels.simd.vectors import flat

_scratch: dict[tuple[str, torch.dtype], torch.Tensor] = {}
recorders: list[Callable[[Callable[[], object]], None]] = []  # Each hears of every call.


def launch(kernel: Any, *arguments: Any) -> None:
    """The kernel gets each tensor, which must be contiguous, as its flat memory."""
    with torch._C.DisableTorchFunction():
        call = partial(kernel, *[flat(part) if isinstance(part, torch.Tensor) else part for part in arguments])
    call()
    for record in recorders:
        record(call)


def scratch(name: str, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Memory that is good until the name is next used. Fresh memory costs a page fault for each 4 KiB."""
    size, key = math.prod(shape), (name, dtype)
    if key not in _scratch or len(_scratch[key]) < size:
        with torch.inference_mode(False):
            _scratch[key] = torch.empty(1 << size.bit_length(), dtype=dtype, device="cpu")
    return _scratch[key][:size].view(shape)
