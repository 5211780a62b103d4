"""Calls into CPU kernels. A forward pass that reaches memory only through `launch` and torch can be replayed."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from quant_methods.kernels.simd.vectors import flat

_scratch: dict[tuple[str, torch.dtype], torch.Tensor] = {}

# Each of these is given every launch, as a function that makes the same call again.
recorders: list[Callable[[Callable[[], object]], None]] = []


def bind(kernel: Any, *arguments: Any) -> Callable[[], object]:
    """A call of a kernel. It gets each tensor, which must be contiguous, as a flat array of the same memory."""
    with torch._C.DisableTorchFunction():  # Otherwise a recording would take this for Python reading a tensor's values.
        flattened = [flat(argument) if isinstance(argument, torch.Tensor) else argument for argument in arguments]
    return partial(kernel, *flattened)


def launch(kernel: Any, *arguments: Any) -> None:
    call = bind(kernel, *arguments)
    call()
    for record in recorders:
        record(call)


def scratch(name: str, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Memory that is good until the name is next used.

    It is kept because fresh memory costs a page fault for each 4 KiB.
    """
    size = math.prod(shape)
    key = (name, dtype)
    if key not in _scratch or len(_scratch[key]) < size:
        capacity = 1 << size.bit_length()  # A power of two, so that it seldom has to grow.
        with torch.inference_mode(False):  # Later callers may be outside inference mode, and must be able to write it.
            _scratch[key] = torch.empty(capacity, dtype=dtype, device="cpu")
    return _scratch[key][:size].view(shape)
