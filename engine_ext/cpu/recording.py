"""Records the kernels and torch operations of one call, to run them again on the same memory without the Python."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from quant_methods.kernels.simd import launches

_READS = {torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__}
_UNSTEADY = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_COPIES = {"clone", "contiguous", "to", "_to_copy"}


def _copy_results(results: list[torch.Tensor], call: Callable[[], Any]) -> None:
    for result, fresh in zip(results, tree_leaves(call()), strict=True):
        result.copy_(fresh)


def _into(result: Any, operation: Any, args: tuple, kwargs: dict) -> Callable[[], object]:
    """A call that computes the result again, where it lies."""
    if (name := operation.overloadpacket.__name__) in _COPIES:
        return partial(result.copy_, args[0])
    if "out" in operation.overloadpacket.overloads() or name == "topk":
        with contextlib.suppress(AttributeError, TypeError):  # Few operations lack this, the quickest form.
            (call := partial(getattr(torch, name), *args, **kwargs, out=result))()
            return call
    return partial(_copy_results, tree_leaves(result), partial(operation, *args, **kwargs))


class Recording:
    """It is not `complete` if Python read a value, which might have steered it, or ran a foreign operation."""

    def __init__(self) -> None:
        self.calls: list[Callable[[], object]] = []
        self.complete = True

    def replay(self) -> None:
        for call in self.calls:
            call()

    def add(self, operation: Any, args: tuple, kwargs: dict, result: Any) -> None:
        results = tree_leaves(result)
        is_steady = not _UNSTEADY.intersection(operation.tags) and all(map(torch.is_tensor, results))
        if operation.namespace != "aten" or not is_steady or torch.Tag.inplace_view in operation.tags:
            self.complete = False
        elif operation._schema.is_mutable:
            self.calls.append(partial(operation, *args, **kwargs))
        elif "empty" not in operation.__name__:
            given = {part.untyped_storage().data_ptr() for part in tree_leaves((args, kwargs)) if torch.is_tensor(part)}
            if any(part.numel() and part.untyped_storage().data_ptr() not in given for part in results):  # No view.
                self.calls.append(_into(result, operation, args, kwargs))

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        recording = self

        class Reads(TorchFunctionMode):
            def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
                recording.complete &= function not in _READS
                return function(*args, **kwargs or {})

        class Operations(TorchDispatchMode):
            def __torch_dispatch__(self, operation: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
                recording.add(operation, args, kwargs or {}, result := operation(*args, **kwargs or {}))
                return result

        launches.recorders.append(self.calls.append)
        try:
            with Reads(), Operations():
                yield
        finally:
            launches.recorders.pop()
