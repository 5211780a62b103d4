"""Tensors that are on the CPU, but say that they are on a GPU and keep its rules. pretend_gpu.py uses them.

A tensor's place is a mark on its storage, which its views share.
"""

import ctypes

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode
from torch.utils import _device, _pytree

# The places. A kernel can read pinned memory, but in all else that counts as the host's.
HOST = "host"
PINNED = "pinned"
DEVICE = "device"

_CUDA = torch.device("cuda", 0)
_CPU = torch.device("cpu")

# These bring a value to the host, which must wait for the device to compute it.
_WAITING = {"item", "tolist", "nonzero", "unique", "equal", "__bool__", "__int__", "__float__", "__index__"}
# These may take tensors on the host and on the device together.
_CROSSING = {"copy_", "to", "__set__", "_has_compatible_shallow_copy_type", "type_as"}

_NO_ANSWER = object()


def place_of(tensor):
    """Call it with torch's function modes off."""
    return getattr(tensor.untyped_storage(), "place", HOST)


class Placement(TorchFunctionMode):
    """Runs every function of torch on the CPU, and marks its results with the place that they would have had."""

    def __init__(self, wait):
        """`wait` is called wherever the host would wait for the device."""
        super().__init__()
        self.wait = wait

    def __torch_function__(self, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            call = self._prepare(function, list(args), dict(kwargs or {}))
        return call()  # Other modes, and subclasses of Tensor, must still see the call itself.

    def _prepare(self, function, args, kwargs):
        """Returns a function without arguments that gives the call's result."""
        name = getattr(function, "__name__", "")
        own_place = place_of(args[0]) if args and _has_storage(args[0]) else None
        answer = _answer_about_place(function, name, own_place)
        if answer is not _NO_ANSWER:
            return lambda: answer
        if name == "numpy" and own_place == DEVICE:
            raise TypeError("numpy cannot read the device")
        if function is torch.device or name == "__get__" or _is_vllms_operation(function):
            return lambda: function(*args, **kwargs)
        if name == "as_tensor" and not isinstance(args[0], Tensor) and hasattr(args[0], "__cuda_array_interface__"):
            return lambda: _device_view_of(args[0])
        if name in ("cpu", "cuda", "pin_memory"):  # Each is a case of `to`.
            args = [args[0], "cuda" if name == "cuda" else "cpu"]
            kwargs = {"pin_memory": name == "pin_memory", "non_blocking": kwargs.get("non_blocking", False)}
            return self._prepare_operation(Tensor.to, "to", args, kwargs, own_place)
        return self._prepare_operation(function, name, args, kwargs, own_place)

    def _prepare_operation(self, function, name, args, kwargs, own_place):
        """For a call that may make tensors. `own_place` is that of its first argument."""
        _require_one_place(name, args, kwargs)
        inputs = _tensors_in((args, kwargs))
        inputs_on_device = [_is_on_device(tensor) for tensor in inputs]

        place = DEVICE if any(inputs_on_device) else HOST
        requested = _requested_device(function, args, kwargs)
        if requested is not None and requested.type != "meta":
            place = DEVICE if requested.type == "cuda" else HOST
            _redirect_to_cpu(args, kwargs)
        if kwargs.pop("pin_memory", False):
            place = PINNED

        ends_on_device = place == DEVICE
        crosses = name in ("to", "copy_") and any(on_device != ends_on_device for on_device in inputs_on_device)
        becomes_pinned = place == PINNED and own_place != PINNED
        if name == "to" and (crosses or becomes_pinned):
            kwargs["copy"] = True  # From the CPU to the CPU, torch would return the same memory.
        is_blocking_copy = crosses and not kwargs.get("non_blocking")
        if is_blocking_copy or (name in _WAITING and own_place == DEVICE):
            self.wait()
        return lambda: _marked(function(*args, **kwargs), place, inputs)


def _has_storage(value):
    return isinstance(value, Tensor) and not value.is_meta


def _tensors_in(tree):
    return [leaf for leaf in _pytree.tree_leaves(tree) if _has_storage(leaf)]


def _is_on_device(tensor):
    return place_of(tensor) == DEVICE


def _names_a_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value.startswith(("cuda", "cpu", "meta")))


def _is_vllms_operation(function):
    """Its body enters the mode again, so it marks its own results."""
    return isinstance(function, OpOverload | OpOverloadPacket) and str(function).startswith("vllm.")


def _answer_about_place(function, name, place):
    """The result of a call that only asks where a tensor is, unless the CPU's own answer is right."""
    if name == "is_pinned":
        return place == PINNED
    if name == "get_device":
        return 0 if place == DEVICE else -1
    if name == "record_stream":
        return None
    if place == DEVICE:
        if function == Tensor.device.__get__:
            return _CUDA
        if function == Tensor.is_cuda.__get__:
            return True
        if function == Tensor.is_cpu.__get__:
            return False
    return _NO_ANSWER


def _device_view_of(owner):
    """The bytes that an object offers through CUDA's array interface."""
    address, _ = owner.__cuda_array_interface__["data"]
    (num_bytes,) = owner.__cuda_array_interface__["shape"]
    memory = (ctypes.c_char * num_bytes).from_address(address)
    memory.owner = owner  # This keeps the bytes alive for as long as the view.
    return _marked(torch.frombuffer(memory, dtype=torch.uint8), DEVICE, inputs=[])


def _require_one_place(name, args, kwargs):
    if name in _CROSSING or not args:
        return
    is_indexing = name in ("__getitem__", "__setitem__")
    operands = _operands_of_indexing(*args) if is_indexing else _tensors_in((args, kwargs))
    has_device = any(_is_on_device(tensor) for tensor in operands)
    # A scalar on the host may join tensors on the device.
    if has_device and any(tensor.ndim and not _is_on_device(tensor) for tensor in operands):
        raise RuntimeError(f"{name} was given tensors on the host and on the device")


def _operands_of_indexing(tensor, index, source=None):
    """Those that must be in one place. Indices may be on the host, and a plain slice takes a source from anywhere."""
    indices = _tensors_in(index)
    operands = _tensors_in(tensor)
    if indices:
        operands += _tensors_in(source)
    return operands + [one for one in indices if _is_on_device(one)]


def _requested_device(function, args, kwargs):
    """The device that the call names, or else for a constructor the default one. Most calls have neither."""
    device = kwargs.get("device") or next(filter(_names_a_device, args), None)
    if device is None and function in _device._device_constructors():
        device = _device.CURRENT_DEVICE
    return None if device is None else torch.device(device)


def _redirect_to_cpu(args, kwargs):
    """Changes the arguments in place."""
    if any(map(_names_a_device, args)):
        args[:] = [_CPU if _names_a_device(value) else value for value in args]
    else:
        kwargs["device"] = _CPU


def _marked(results, place, inputs):
    """Marks the results that have new memory. A view of an input keeps that input's place."""
    if place == HOST:
        return results
    with torch._C.DisableTorchFunction():
        old_storages = [tensor.untyped_storage() for tensor in inputs]
        for tensor in _tensors_in(results):
            storage = tensor.untyped_storage()
            if not any(storage is old for old in old_storages):
                storage.place = place
    return results
