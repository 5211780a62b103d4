"""Runs the source of vLLM's block table kernels through numba, one lane to a block. Triton's interpreter is a
thousand times slower, which rules out a million steps.

Every value is an integer. A pointer counts elements, and has their size in its top byte.
"""

import contextlib
import functools
import inspect
import itertools
import types
from unittest import mock

import numba
import numpy as np
import torch
from numba.extending import overload_method
from vllm.v1.worker.cpu.buffer_utils import UvaBuffer
from vllm.v1.worker.gpu import block_table, buffer_utils

from quant_methods.kernels.simd.vectors import pointer_to

_GRID = np.zeros(4, np.int64)  # This program's two indices, and the grid's two sizes.
_GRID_ADDRESS = _GRID.ctypes.data


@numba.njit
def _cast(address, size):
    return np.int64(size) << 56 | np.int64(address) // size


@numba.njit
def _element(pointer, dtype):
    return numba.carray(pointer_to((pointer & (1 << 56) - 1) * (pointer >> 56)), 1, dtype)


@numba.njit
def _load(pointer, mask=True, other=0):
    if not mask:
        return np.int64(other)
    if pointer >> 56 == 1:
        return np.int64(_element(pointer, np.int8)[0])
    return np.int64(_element(pointer, np.int32)[0]) if pointer >> 56 == 4 else _element(pointer, np.int64)[0]


@numba.njit
def _store(pointer, value, mask=True):
    if mask and pointer >> 56 == 4:
        _element(pointer, np.int32)[0] = value
    elif mask:
        _element(pointer, np.int64)[0] = value


@overload_method(numba.types.Integer, "to")
def _to(value, dtype):
    return lambda value, dtype: value


_LANGUAGE = types.ModuleType("tl")
vars(_LANGUAGE).update(
    int32=4,
    int64=8,
    range=range,
    load=_load,
    store=_store,
    cast=_cast,
    pointer_type=numba.njit(lambda size: size),
    multiple_of=numba.njit(lambda pointer, alignment: pointer),
    arange=numba.njit(lambda start, end: start),
    maximum=numba.njit(lambda a, b: max(a, b)),
    where=numba.njit(lambda condition, a, b: np.int64(a) if condition else np.int64(b)),
    program_id=numba.njit(lambda axis: _load(_cast(_GRID_ADDRESS, 8) + axis)),
    num_programs=numba.njit(lambda axis: _load(_cast(_GRID_ADDRESS, 8) + 2 + axis)),
)


@functools.cache
def _compiled(kernel):
    function = getattr(kernel, "fn", kernel)
    helpers = {"_load_ptr": _compiled(buffer_utils._load_ptr)} if "_load_ptr" in function.__code__.co_names else {}
    return numba.njit(types.FunctionType(function.__code__, {"tl": _LANGUAGE, **helpers}))


def _integer(value):
    if isinstance(value, torch.Tensor):
        return value.element_size() << 56 | value.data_ptr() // value.element_size()
    return int(value or 0)


class _Launcher:
    def __init__(self, kernel):
        self.program = _compiled(kernel)
        self.names = list(inspect.signature(self.program.py_func).parameters)

    def __getitem__(self, grid):
        def launch(*args, **kwargs):
            constants = (1 if "BLOCK_SIZE" in name else kwargs[name] for name in self.names[len(args) :])
            values = [*map(_integer, args), *map(_integer, constants)]
            _GRID[2:] = grid
            for _GRID[0], _GRID[1] in itertools.product(*map(range, grid)):
                self.program(*values)

        return launch


@contextlib.contextmanager
def scalar_block_tables():
    kernels = {
        block_table: ("_gather_block_tables_kernel", "_compute_slot_mappings_kernel"),
        buffer_utils: ("_apply_write_kernel",),
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(buffer_utils, _WRITE_BLOCK_SIZE=1, UvaBuffer=UvaBuffer))
        for module, names in kernels.items():
            stack.enter_context(
                mock.patch.multiple(module, **{name: _Launcher(getattr(module, name)) for name in names})
            )
        yield
