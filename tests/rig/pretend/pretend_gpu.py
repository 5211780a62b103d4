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
from rig.pretend.pretend_tensors import HOST, Placement, place_of

_MEMORY_BYTES = 1 << 30
_PROPERTIES = SimpleNamespace(
    name="interpreter",
    major=9,
    minor=0,
    multi_processor_count=2,
    total_memory=_MEMORY_BYTES,
    is_integrated=False,
    L2_cache_size=1 << 10,
)


class _Device:
    """The device's queue, in ticks of a counter that orders events, sleeps and waits.

    Work ends at once, except what follows a sleep: that ends when the host waits for it.
    """

    def __init__(self):
        self.capturing = None  # The graph that is being captured.
        self.ticks = itertools.count(1)
        self.slept_at = 0  # The tick of the latest sleep.
        self.waited_until = 0  # The host has waited for everything up to this tick.

    def sleep(self, cycles):
        self.slept_at = next(self.ticks)

    def wait(self, *args):
        if self.capturing is not None:
            raise RuntimeError("the host waited for the device while it captured a graph")
        self.waited_until = next(self.ticks)

    def has_reached(self, tick):
        return tick < self.slept_at or self.waited_until >= self.slept_at


_device = _Device()


class Event:
    def __init__(self, *args, **kwargs):
        self.tick = 0

    def record(self, stream=None):
        self.tick = next(_device.ticks)
        self.seconds = time.perf_counter()

    def synchronize(self):
        _device.waited_until = max(_device.waited_until, self.tick)

    def query(self):
        return _device.has_reached(self.tick)

    def wait(self, stream=None):
        pass

    def elapsed_time(self, end):
        return 1e3 * (end.seconds - self.seconds)


class Stream(contextlib.nullcontext):
    """All streams are one, so none has to wait for another."""

    cuda_stream = 0
    device = torch.device("cuda", 0)

    def __init__(self, *args, **kwargs):
        super().__init__(self)

    def wait_stream(self, other):
        pass

    def wait_event(self, event):
        pass

    def synchronize(self):
        _device.wait()


class Generator(torch.Generator):
    """The host's, whichever device is asked for."""

    def __new__(cls, device=None):
        return super().__new__(cls)


class Graph(TorchDispatchMode):
    """Records torch's operations and Triton's launches, as functions that do them again in the same memory."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation.namespace != "aten":
            # A custom operation's body is Python, which a real graph does not run again. So record what it calls.
            with self:
                return operation.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        results = operation(*args, **kwargs)

        def run_again():
            new_results = operation(*args, **kwargs)
            for old, new in zip(_pytree.tree_leaves(results), _pytree.tree_leaves(new_results), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.steps.append(run_again)
        return results

    def replay(self):
        with torch.inference_mode(), torch._C.DisableTorchFunction():
            for step in self.steps:
                step()

    def reset(self):
        self.steps.clear()


@contextlib.contextmanager
def _capture(graph, *args, **kwargs):
    _device.capturing = graph
    try:
        with graph:
            yield
    finally:
        _device.capturing = None


def _returning(answer):
    return lambda *args, **kwargs: answer


def _replace_cuda_functions():
    stream = Stream()
    fixed_answers = {
        "is_available": False,
        "device_count": 2,
        "current_device": 0,
        "current_device_index": 0,
        "device_index": contextlib.nullcontext(),
        "get_device_properties": _PROPERTIES,
        "current_stream": stream,
        "stream": stream,
        "graph_pool_handle": (0, 0),
        "memory_stats": {},
        "memory_reserved": 0,
        "memory_allocated": 0,
        "max_memory_allocated": 0,
        "get_memory_info": (_MEMORY_BYTES, _MEMORY_BYTES),
        "mem_get_info": (_MEMORY_BYTES, _MEMORY_BYTES),
        # These do nothing.
        "set_device": None,
        "set_device_index": None,
        "set_stream": None,
        "empty_cache": None,
        "empty_host_cache": None,
        "reset_peak_memory_stats": None,
    }
    replacements = {name: _returning(answer) for name, answer in fixed_answers.items()}
    replacements |= {
        "Event": Event,
        "Stream": Stream,
        "CUDAGraph": Graph,
        "graph": _capture,
        "is_current_stream_capturing": lambda: _device.capturing is not None,
        "_sleep": _device.sleep,
        "synchronize": _device.wait,
    }
    for module in (torch.cuda, torch.accelerator):
        for name, replacement in replacements.items():
            if hasattr(module, name):  # Each module has only some of them, and which depends on torch's release.
                setattr(module, name, replacement)
    torch.Event = Event
    torch.Generator = Generator
    torch.Stream = Stream


def _require_on_device(kernel, arguments):
    with torch._C.DisableTorchFunction():
        for value in _pytree.tree_leaves(arguments):
            if isinstance(value, torch.Tensor) and value.numel() and place_of(value) == HOST:
                raise ValueError(f"{kernel.fn.__name__} was given a tensor on the host")


def _replace_triton_launches():
    """A launch refuses tensors on the host, and during a capture it is recorded and not run."""
    interpret = InterpretedFunction.run

    def launch(kernel, /, *args, **kwargs):
        _require_on_device(kernel, (args, kwargs))

        def run():
            with torch._C.DisableTorchFunction(), _disable_current_modes():
                interpret(kernel, *args, **kwargs)

        if _device.capturing is not None:
            _device.capturing.steps.append(run)
        else:
            run()

    InterpretedFunction.run = launch
    InterpretedFunction.constexprs = ()  # A compiled kernel has this attribute, and an interpreted one does not.


def _with_placement(function):
    def placed(*args, **kwargs):
        with Placement(_device.wait):
            return function(*args, **kwargs)

    return placed


def _place_tensors_everywhere():
    """A mode of torch's holds neither in a custom operation nor in a new thread, so each must enter it again."""
    register = torch.library.Library.impl

    def register_placed(library, name, function, *args, **kwargs):
        if library.ns == "vllm":
            function = _with_placement(function)
        return register(library, name, function, *args, **kwargs)

    torch.library.Library.impl = register_placed
    threading.Thread.run = _with_placement(threading.Thread.run)
    Placement(_device.wait).__enter__()


@functools.cache
def install():
    """It holds for the rest of the process, which must have imported Triton with TRITON_INTERPRET=1."""
    repair()
    os.register_at_fork(after_in_child=gc.freeze)  # Or a rank would hang on closing what an earlier engine left.
    _replace_cuda_functions()
    _replace_triton_launches()
    _place_tensors_everywhere()
