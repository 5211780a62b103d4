"""What snug's numba kernels are written with.

- `vectors`: all that a kernel's body uses: the decorators, loads, stores and sums.
- `runs`: quicker loads of narrow floats, for attention in decode.
- `threads`: how threads share a kernel's tasks.
- `launches`: how Python calls a kernel, and the scratch memory between kernels.
- `amx`: Intel's matrix units.
- `vector_type`: how numba comes to know a value that is a few registers, and its arithmetic operators.
- `instructions`: the LLVM code for one register, on this processor.
"""
