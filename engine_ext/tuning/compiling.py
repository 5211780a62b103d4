"""Builds kernels for a GPU without using one, specialised as their own launchers would have them."""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

# The most bytes that one program may have, by architecture.
_SHARED_MEMORY = {90: 227 << 10, 100: 227 << 10}
_LEAST_SHARED_MEMORY = 99 << 10  # sm_80's table serves every other GPU, and some have no more than this.


class Build(NamedTuple):
    name: str
    warps: int
    shared: int  # Bytes of shared memory for each program.
    registers: int
    spilled: int  # Bytes of stack for each thread.
    sass: str


def inspect(kernel: Any) -> Build:
    """Disassembles a compiled kernel."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", dump)
    return Build(kernel.name, kernel.metadata.num_warps, kernel.metadata.shared, int(registers), int(stack), dump)


@contextlib.contextmanager
def compiling_for(architecture: int) -> Iterator[list[Any]]:
    """Within this, a launch compiles its kernel and adds it to the list. Tensors may be on the meta device."""
    kernels: list[Any] = []
    stock_run = triton.JITFunction.run

    def compile_only(function: Any, *args: Any, **kwargs: Any) -> None:
        kernel = stock_run(function, *args, **kwargs | {"warmup": True})
        if kernel not in kernels:
            kernels.append(kernel)

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",  # Triton keeps a cache for each device.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        yield kernels


def builds_of(case: Any, architecture: int) -> list[Build]:
    with compiling_for(architecture) as kernels:
        case.launch()
    return [inspect(kernel) for kernel in kernels]


def faults_of(build: Build, architecture: int) -> list[str]:
    """The reasons why a build must not be in a table."""
    faults = []
    if build.spilled:
        faults.append(f"{build.spilled} bytes spilled")
    if build.shared > _SHARED_MEMORY.get(architecture, _LEAST_SHARED_MEMORY):
        faults.append(f"{build.shared} bytes of shared memory")
    return faults
