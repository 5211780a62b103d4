"""Builds the kernels for a GPU that is not here, specialised as their own launchers would have them."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from quant_methods.kernels.tuning.tiles import Gpu

# For a program. Any other GPU may have as little as 99 KiB, and sm_80's table serves them all.
SHARED_MEMORY = {90: 227 << 10, 100: 227 << 10}


class Build(NamedTuple):
    name: str
    shared: int  # Bytes of shared memory for each program.
    registers: int
    spilled: int  # Bytes of stack for each thread.
    sass: str


def inspect(kernel: Any) -> Build:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", dump)
    return Build(kernel.name, kernel.metadata.shared, int(registers), int(stack), dump)


@contextlib.contextmanager
def compiling_for(architecture: int) -> Iterator[list[Any]]:
    """Within this, a launch compiles its kernel and adds it to the list. Tensors may be on the meta device."""
    kernels: list[Any] = []
    launch = triton.JITFunction.run

    def compile_only(function: Any, *args: Any, **kwargs: Any) -> None:
        kernel = launch(function, *args, **kwargs | {"warmup": True})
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


def builds_of(case, architecture):
    with compiling_for(architecture) as kernels:
        case.launch()
    return [inspect(kernel) for kernel in kernels]


def faults_of(build, architecture):
    """Why a build must not be in a table."""
    faults = [f"{build.spilled} bytes spilled"] if build.spilled else []
    return faults + (
        [f"{build.shared} bytes of shared memory"] if build.shared > SHARED_MEMORY.get(architecture, 99 << 10) else []
    )


if __name__ == "__main__":
    from rig.kernels.kernel_cases import build_cases

    gpu, found = Gpu(sys.argv[1], int(sys.argv[2]), 132), []
    for name, case in build_cases(gpu):
        for build in builds_of(case, gpu.architecture):
            instructions = sorted(set(re.findall(r"\b(?:LDG|\w*MMA)[\w.]*", build.sass)))
            found.append([name, build.name, faults_of(build, gpu.architecture), instructions])
    print(json.dumps(found))
