"""Records the kernels and torch operations of one call, to run them again on the same memory without the Python."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine_ext.cpu import elementwise
from quant_methods.kernels.simd import launches

Call = Callable[[], object]

# These hand a tensor's values to Python without passing through torch's dispatcher.
_READS = {torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__}
# An operation with one of these tags gives Python a value, or gives a tensor a shape, that a replay cannot renew.
_UNREPLAYABLE_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
_COPIES = {"clone", "contiguous", "to", "_to_copy"}


class Recording:
    """The calls that write memory, in order, each bound to the tensors that it had when it was recorded."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype  # The model's.
        self.calls: list[Call] = []
        # It is not complete if Python read a value, which may have steered it, or ran an operation that is not torch's.
        self.is_complete = True

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        """Records all that runs inside this context."""
        launches.recorders.append(self.calls.append)
        try:
            with _NoticeReads(self), _RecordOperations(self):
                yield
        finally:
            launches.recorders.pop()

    def replay(self) -> None:
        for call in self.calls:
            call()

    def add_operation(self, operation: Any, args: tuple, kwargs: dict, result: Any) -> None:
        """`operation` is one of torch's, which has just given `result`."""
        outputs = tree_leaves(result)
        if not _is_replayable(operation, outputs):
            self.is_complete = False
        elif operation._schema.is_mutable:  # It writes to its arguments, so the same call does so again.
            self.calls.append(partial(operation, *args, **kwargs))
        elif _fills_new_memory(operation, tree_leaves((args, kwargs)), outputs):
            kernel = None if kwargs else elementwise.kernel_for(operation, args, result, self.dtype)
            self.calls.append(kernel or _call_that_refills(result, operation, args, kwargs))


class _NoticeReads(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function in _READS:
            self.recording.is_complete = False
        return function(*args, **(kwargs or {}))


class _RecordOperations(TorchDispatchMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_dispatch__(self, operation: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operation(*args, **kwargs)
        self.recording.add_operation(operation, args, kwargs, result)
        return result


def _is_replayable(operation: Any, outputs: list[Any]) -> bool:
    if operation.namespace != "aten" or not _UNREPLAYABLE_TAGS.isdisjoint(operation.tags):
        return False
    return all(map(torch.is_tensor, outputs))


def _fills_new_memory(operation: Any, inputs: list[Any], outputs: list[torch.Tensor]) -> bool:
    """False for a view and for a bare allocation, which a replay need not repeat."""
    if "empty" in operation.__name__:
        return False
    input_storages = {value.untyped_storage().data_ptr() for value in inputs if torch.is_tensor(value)}
    return any(output.numel() and output.untyped_storage().data_ptr() not in input_storages for output in outputs)


def _call_that_refills(result: Any, operation: Any, args: tuple, kwargs: dict) -> Call:
    """A call that computes `result` again, in the same memory."""
    name = operation.overloadpacket.__name__
    if name in _COPIES:
        return partial(result.copy_, args[0])
    # The quickest form is `torch.name(..., out=result)`. topk has it, under an overload of another name.
    if "out" in operation.overloadpacket.overloads() or name == "topk":
        with contextlib.suppress(AttributeError, TypeError):  # A few lack it, which only a trial call shows.
            call = partial(getattr(torch, name), *args, **kwargs, out=result)
            call()
            return call
    return partial(_compute_and_copy, tree_leaves(result), partial(operation, *args, **kwargs))


def _compute_and_copy(outputs: list[torch.Tensor], compute: Call) -> None:
    for output, fresh in zip(outputs, tree_leaves(compute()), strict=True):
        output.copy_(fresh)
