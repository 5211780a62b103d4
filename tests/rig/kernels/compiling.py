"""Builds the kernels for a GPU that is not here, specialised as their own launchers would have them.

`python -m rig.kernels.compiling TABLE ARCHITECTURE` builds every tile of a table, and prints a report of each as JSON.
"""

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

# The most bytes that one program may have, by architecture.
_SHARED_MEMORY = {90: 227 << 10, 100: 227 << 10}
_LEAST_SHARED_MEMORY = 99 << 10  # sm_80's table serves every other GPU, and some have no more than this.


class Build(NamedTuple):
    name: str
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
    return Build(kernel.name, kernel.metadata.shared, int(registers), int(stack), dump)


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


def builds_of(case, architecture):
    with compiling_for(architecture) as kernels:
        case.launch()
    return [inspect(kernel) for kernel in kernels]


def faults_of(build, architecture):
    """The reasons why a build must not be in a table."""
    faults = []
    if build.spilled:
        faults.append(f"{build.spilled} bytes spilled")
    if build.shared > _SHARED_MEMORY.get(architecture, _LEAST_SHARED_MEMORY):
        faults.append(f"{build.shared} bytes of shared memory")
    return faults


def _loads_and_products(build):
    """The instructions that read device memory or use the tensor cores."""
    return sorted(set(re.findall(r"\b(?:LDG|\w*MMA)[\w.]*", build.sass)))


def _report_builds(gpu):
    from rig.kernels.kernel_cases import build_cases

    for case_name, case in build_cases(gpu):
        for build in builds_of(case, gpu.architecture):
            yield {
                "case": case_name,
                "kernel": build.name,
                "faults": faults_of(build, gpu.architecture),
                "instructions": _loads_and_products(build),
            }


if __name__ == "__main__":
    table, architecture = sys.argv[1:]
    print(json.dumps(list(_report_builds(Gpu(table, int(architecture), multiprocessors=132)))))
