"""Defines plain Python functions as operations in `torch.ops._C`, with schemas made from their annotations."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from engine_ext.cpu.operations import activations, batch, memory, sampling

_library = torch.library.Library("_C", "FRAGMENT")  # The operations last as long as this object.

_ARRAY_ANNOTATIONS = (np.ndarray, np.ndarray | None)
_SCHEMA_TYPES = {
    np.ndarray: "Tensor",
    np.ndarray | None: "Tensor?",
    torch.Tensor: "Tensor",
    torch.Tensor | None: "Tensor?",
    int: "int",
    bool: "bool",
    list[int]: "int[]",
    None: "()",
}


@functools.cache
def define_operations() -> None:
    for module in (activations, batch, memory, sampling):
        for function in module.OPERATIONS:
            _library.define(_schema_of(function))
            _library.impl(function.__name__, _taking_tensors(function), "CompositeExplicitAutograd")


def _schema_of(function: Callable[..., Any]) -> str:
    """The schema does not say which arguments are written to, which matters only to a compiler."""
    signature = inspect.signature(function)
    parameters = [f"{_SCHEMA_TYPES[parameter.annotation]} {name}" for name, parameter in signature.parameters.items()]
    return f"{function.__name__}({', '.join(parameters)}) -> {_SCHEMA_TYPES[signature.return_annotation]}"


def _taking_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    """Where `function` is annotated with a numpy array, it gets an array over the tensor's own memory."""
    parameters = inspect.signature(function).parameters.values()
    array_indices = [index for index, parameter in enumerate(parameters) if parameter.annotation in _ARRAY_ANNOTATIONS]

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        arguments = list(args)
        for index in array_indices:
            if arguments[index] is not None:
                arguments[index] = arguments[index].numpy()
        return function(*arguments)

    return call
