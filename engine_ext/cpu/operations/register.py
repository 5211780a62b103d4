"""Defines the operations that vLLM's CPU build would compile into `torch.ops._C`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_library = torch.library.Library("_C", "FRAGMENT")
_TYPES = {
    np.ndarray: "Tensor",
    np.ndarray | None: "Tensor?",
    torch.Tensor: "Tensor",
    torch.Tensor | None: "Tensor?",
    int: "int",
    bool: "bool",
    list[int]: "int[]",
    None: "()",
}


def operation(function: Callable[..., Any]) -> Callable[..., Any]:
    """Register a function under its own name. Where it is annotated with a numpy array, it gets the tensor's memory.

    The schema does not say which arguments are written to, which matters only to a compiler.
    """
    signature = inspect.signature(function)
    kinds = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    arrays = [kind in (np.ndarray, np.ndarray | None) for kind in kinds.values()]

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return function(*(a.numpy() if array and a is not None else a for a, array in zip(args, arrays, strict=True)))

    parameters = ", ".join(f"{_TYPES[kind]} {name}" for name, kind in kinds.items())
    _library.define(f"{function.__name__}({parameters}) -> {_TYPES[signature.return_annotation]}")
    _library.impl(function.__name__, call, "CompositeExplicitAutograd")
    return function


@operation
def init_cpu_memory_env(nodes: list[int]) -> None:
    """vLLM's build binds memory to a NUMA node here. Linux places pages near the core that first writes them."""


@operation
def gelu_new(out: torch.Tensor, x: torch.Tensor) -> None:
    out.copy_(torch.nn.functional.gelu(x, approximate="tanh"))


@operation
def gelu_fast(out: torch.Tensor, x: torch.Tensor) -> None:
    gelu_new(out, x)


@operation
def gelu_quick(out: torch.Tensor, x: torch.Tensor) -> None:
    torch.mul(x, torch.sigmoid(1.702 * x), out=out)
