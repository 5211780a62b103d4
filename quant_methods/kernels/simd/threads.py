"""How a kernel shares its tasks among threads.

Each thread begins with an equal run of the tasks, in order. So what a task prefetches past its own end reaches the core
that will read it. A thread that is done then helps the others with theirs.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.vector_type import Emitter
from quant_methods.kernels.simd.vectors import Array

# A kernel that passes once over fewer elements is done sooner on one thread than it could start the others.
MANY_ELEMENTS = 1 << 14

_COUNTER_STRIDE = 16  # It keeps two threads' counters out of one cache line.


@v.serial
def new_counters(num_threads: int) -> Array:
    """For `claimed`. Make them before the threads start."""
    return np.zeros(num_threads * _COUNTER_STRIDE, np.int64)


@intrinsic
def _claim(_: Any, counters: Any, at: Any) -> Emitter:
    """Add 1 to a counter atomically, and return what it held before."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(counters)(context, builder, args[0]).data
        return builder.atomic_rmw("add", builder.gep(data, [args[1]]), ir.IntType(64)(1), "monotonic")

    return types.int64(counters, types.int64), emit


@v.inlined
def claimed(counters: Array, thread: int, num_tasks: int) -> Iterator[int]:
    """The tasks that this thread wins."""
    num_threads = len(counters) // _COUNTER_STRIDE
    for turn in range(num_threads):
        owner = (np.int64(thread) + turn) % num_threads
        first = num_tasks * owner // num_threads
        end = num_tasks * (owner + 1) // num_threads
        at = owner * _COUNTER_STRIDE
        while first + counters[at] < end:  # A plain read spares a run that is done the atomic one.
            task = first + _claim(counters, at)
            if task < end:
                yield task


@v.serial
def matrices_in_use(row_starts: Array) -> Array:
    """Those of a grouped product that have rows. Only they make tasks, so that the threads' runs are equal in work."""
    matrices = np.empty(len(row_starts) - 1, np.int64)
    count = 0
    for matrix in range(len(matrices)):
        if row_starts[matrix] < row_starts[matrix + 1]:
            matrices[count] = matrix
            count += 1
    return matrices[:count]
