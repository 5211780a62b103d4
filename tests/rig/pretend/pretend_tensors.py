"""Tensors that are on the CPU, but say that they are on a GPU and keep its rules. pretend_gpu.py uses them."""

import ctypes

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode
from torch.utils import _device, _pytree

_GPU, _HOST = torch.device("cuda", 0), torch.device("cpu")
_WAITING = {"item", "tolist", "nonzero", "unique", "equal", "__bool__", "__int__", "__float__", "__index__"}
_CROSSING = {"copy_", "to", "__set__", "_has_compatible_shallow_copy_type", "type_as"}


def place_of(tensor):
    """The place is a mark on the storage, which views share. Call it with torch's function modes off."""
    return getattr(tensor.untyped_storage(), "place", "host")


def _tensors(tree):
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, Tensor) and not leaf.is_meta]


def _is_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value.startswith(("cuda", "cpu", "meta")))


def _require_one_place(name, args, kwargs):
    if name in _CROSSING or not args:
        return
    together = _tensors((args, kwargs))
    if name in ("__getitem__", "__setitem__"):  # Indices may be on the host, and a slice takes any source.
        indices = _tensors(args[1])
        together = _tensors((args[0], args[2:] if indices else ())) + [i for i in indices if place_of(i) == "device"]
    if len({place_of(t) == "device" for t in together if t.ndim or place_of(t) == "device"}) > 1:
        raise RuntimeError(f"{name} was given tensors on the host and on the device")


class Placement(TorchFunctionMode):
    def __init__(self, wait):
        """`wait` is called wherever the host would wait for the device."""
        super().__init__()
        self.wait = wait

    def __torch_function__(self, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            call = self._prepare(function, getattr(function, "__name__", ""), list(args), dict(kwargs or {}))
        return call()

    def _prepare(self, function, name, args, kwargs):
        own = place_of(args[0]) if args and _tensors(args[:1]) and isinstance(args[0], Tensor) else None
        if function == Tensor.device.__get__ and own == "device":
            return lambda: _GPU
        if function in (Tensor.is_cuda.__get__, Tensor.is_cpu.__get__) and own == "device":
            return lambda: function == Tensor.is_cuda.__get__
        if name in ("is_pinned", "get_device", "record_stream"):
            return lambda: own == "pinned" if name == "is_pinned" else (own == "device") - 1
        if name == "numpy" and own == "device":
            raise TypeError("numpy cannot read the device")
        is_custom = isinstance(function, OpOverload | OpOverloadPacket) and str(function).startswith("vllm.")
        if function is torch.device or name == "__get__" or is_custom:
            return lambda: function(*args, **kwargs)
        if name == "as_tensor" and not isinstance(args[0], Tensor) and hasattr(args[0], "__cuda_array_interface__"):
            (address, _), (size,) = map(args[0].__cuda_array_interface__.get, ("data", "shape"))
            memory = (ctypes.c_char * size).from_address(address)
            memory.owner = args[0]
            return lambda: _marked(torch.frombuffer(memory, dtype=torch.uint8), "device", [])
        if name in ("cpu", "cuda", "pin_memory"):
            function, args = Tensor.to, [args[0], "cuda" if name == "cuda" else "cpu"]
            kwargs, name = {"pin_memory": name == "pin_memory", "non_blocking": kwargs.get("non_blocking", False)}, "to"
        _require_one_place(name, args, kwargs)

        inputs = _tensors((args, kwargs))
        place = "device" if any(place_of(tensor) == "device" for tensor in inputs) else "host"
        target = kwargs.get("device") or next(filter(_is_device, args), None)
        if target is None and function in _device._device_constructors():
            target = _device.CURRENT_DEVICE
        if target is not None and torch.device(target).type != "meta":
            place = "device" if torch.device(target).type == "cuda" else "host"
            if any(map(_is_device, args)):
                args = [_HOST if _is_device(value) else value for value in args]
            else:
                kwargs["device"] = _HOST
        if kwargs.pop("pin_memory", False):
            place = "pinned"
        crosses = name in ("to", "copy_") and len({place == "device", *(place_of(t) == "device" for t in inputs)}) > 1
        if name == "to" and (crosses or (place == "pinned" and own != place)):
            kwargs["copy"] = True
        if (crosses and not kwargs.get("non_blocking")) or (name in _WAITING and own == "device"):
            self.wait()
        return lambda: _marked(function(*args, **kwargs), place, inputs)


def _marked(results, place, inputs):
    if place != "host":
        with torch._C.DisableTorchFunction():
            old = [tensor.untyped_storage() for tensor in inputs]
            for tensor in _tensors(results):
                if not any(tensor.untyped_storage() is storage for storage in old):
                    tensor.untyped_storage().place = place
    return results
