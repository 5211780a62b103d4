"""A CUDA device for rehearsals: its tensors are on the CPU, and its kernels run in Triton's interpreter.

Code written for a GPU runs unchanged. A graph replays the recorded operations on the recorded tensors, so a value that
was read on the host stays as it was captured. Nothing runs out of order, so no race shows, and times mean nothing.
"""

import contextlib
import functools
import gc
import itertools
import os
import threading
import time
from types import SimpleNamespace

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.interpreter import InterpretedFunction

from rig.kernels.interpreter import repair
from rig.pretend.pretend_tensors import Placement, place_of

_MEMORY = 1 << 30
_PROPERTIES = SimpleNamespace(
    name="interpreter",
    major=9,
    minor=0,
    multi_processor_count=2,
    total_memory=_MEMORY,
    is_integrated=False,
    L2_cache_size=1 << 10,
)
_state = SimpleNamespace(graph=None, ticks=itertools.count(1), busy_from=0, done=0)


def _wait(*args):
    if _state.graph:
        raise RuntimeError("the host waited for the device while it captured a graph")
    _state.done = next(_state.ticks)


class Event:
    """Work ends at once, except what follows a `_sleep`: that ends when the host waits for it."""

    tick = 0

    def __init__(self, *args, **kwargs):
        pass

    def record(self, stream=None):
        self.tick, self.time = next(_state.ticks), time.perf_counter()

    def synchronize(self):
        _state.done = max(_state.done, self.tick)

    def query(self):
        return self.tick < _state.busy_from or _state.done >= _state.busy_from

    def wait(self, stream=None):
        pass

    def elapsed_time(self, end):
        return 1e3 * (end.time - self.time)


class Stream(contextlib.nullcontext):
    cuda_stream, device = 0, torch.device("cuda", 0)

    def __init__(self, *args, **kwargs):
        super().__init__(self)

    def wait_stream(self, other):
        pass

    wait_event, synchronize = wait_stream, _wait


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace != "aten":  # Its body is Python, which a real graph does not run again.
            with self:
                return operation.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs or {})
        call = functools.partial(operation, *args, **kwargs or {})
        results = call()

        def again():
            for old, new in zip(_pytree.tree_leaves(results), _pytree.tree_leaves(call()), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.steps.append(again)
        return results

    def replay(self):
        with torch.inference_mode(), torch._C.DisableTorchFunction():
            for step in self.steps:
                step()

    def reset(self):
        self.steps.clear()


@contextlib.contextmanager
def _capture(graph, *args, **kwargs):
    _state.graph = graph
    try:
        with graph:
            yield
    finally:
        _state.graph = None


def _launch(kernel):
    with torch._C.DisableTorchFunction():
        for value in (*kernel.args, *kernel.keywords.values()):
            if isinstance(value, torch.Tensor) and value.numel() and place_of(value) == "host":
                raise ValueError(f"{kernel.args[0].fn.__name__} was given a tensor on the host")

    def step():
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            kernel()

    if _state.graph:
        _state.graph.steps.append(step)
    else:
        step()


def _placed(function):
    """A mode holds neither in a custom operation nor in a new thread."""

    def body(*args, **kwargs):
        with Placement(_wait):
            return function(*args, **kwargs)

    return body


def _sleep(cycles):
    _state.busy_from = next(_state.ticks)


@functools.cache
def install():
    """For the rest of the process, which must have imported Triton with TRITON_INTERPRET=1."""
    repair()
    os.register_at_fork(after_in_child=gc.freeze)  # A rank would hang on closing what an earlier engine left.
    stream, answers = Stream(), {"is_available": False, "device_count": 2, "memory_stats": {}}
    answers |= dict.fromkeys(["current_device", "current_device_index", "memory_reserved", "memory_allocated"], 0)
    answers |= dict.fromkeys(["current_stream", "stream"], stream) | {"max_memory_allocated": 0}
    answers |= dict.fromkeys(["get_memory_info", "mem_get_info"], (_MEMORY, _MEMORY))
    answers |= {"get_device_properties": _PROPERTIES, "graph_pool_handle": (0, 0)}
    answers["device_index"] = contextlib.nullcontext()
    ignored = "set_device set_device_index set_stream empty_cache empty_host_cache reset_peak_memory_stats"
    parts = {
        name: lambda *args, _answer=answer, **kwargs: _answer
        for name, answer in (answers | dict.fromkeys(ignored.split())).items()
    }
    parts |= {"Event": Event, "Stream": Stream, "CUDAGraph": Graph, "graph": _capture, "_sleep": _sleep}
    parts["synchronize"] = _wait
    parts["is_current_stream_capturing"] = lambda: _state.graph is not None
    for name, part in parts.items():
        for module in (torch.cuda, torch.accelerator):
            if hasattr(module, name):
                setattr(module, name, part)
    torch.Event, torch.Stream = Event, Stream
    InterpretedFunction.constexprs = ()
    run = InterpretedFunction.run
    InterpretedFunction.run = lambda *args, **kwargs: _launch(functools.partial(run, *args, **kwargs))
    register = torch.library.Library.impl
    torch.library.Library.impl = lambda library, name, function, *args, **kwargs: register(
        library, name, _placed(function) if library.ns == "vllm" else function, *args, **kwargs
    )
    threading.Thread.run = _placed(threading.Thread.run)
    Placement(_wait).__enter__()
