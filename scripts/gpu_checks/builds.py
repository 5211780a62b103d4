"""Compiles kernels on every core at once, into Triton's cache. Compiling is most of a run's work."""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, Self
from unittest import mock

from gpu_checks.plan import Plan
from quant_methods.kernels.tuning.tiles import Gpu

from rig.kernels.compiling import builds_of, faults_of
from rig.kernels.kernel_cases import build_case

_MAX_PROCESSES = 16

Cases = Callable[..., Iterator[tuple[str, Any]]]  # Takes a device, and yields each case with its name.


def _build(gpu: Gpu, case: Any) -> list[str]:
    """Compiles the case's kernels, and returns the reasons not to use them."""
    faults = []
    try:
        for build in builds_of(case, gpu.architecture):
            faults += faults_of(build, gpu.architecture)
    except Exception as error:  # The compiler raises for a tile that it cannot lay out.
        return [type(error).__name__]
    return faults


def _build_tile(gpu: Gpu, shape: Any, tile: Any) -> list[str]:
    return _build(gpu, build_case(shape, tile))


def _build_nth_case(gpu: Gpu, cases: Cases, index: int) -> None:
    """The cases are seeded, so a process can make its own, without their memory."""
    _, case = next(islice(cases(device="meta"), index, None))
    _build(gpu, case)


class Compiler:
    """Processes that compile for the GPU without using it."""

    def __init__(self, gpu: Gpu, plan: Plan) -> None:
        self.gpu = gpu
        self.max_cases = 1 if plan.rehearsal else None  # The interpreter has no use for the builds.
        num_processes = min(len(os.sched_getaffinity(0)), _MAX_PROCESSES)
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES=""):
            self.processes = multiprocessing.get_context("spawn").Pool(num_processes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.processes.terminate()

    def prepare(self, cases: Cases) -> None:
        """Builds the cases' kernels, so that their launches find them in the cache."""
        num_cases = len(list(islice(cases(device="meta"), self.max_cases)))
        tasks = [(self.gpu, cases, index) for index in range(num_cases)]
        self.processes.starmap(_build_nth_case, tasks, chunksize=1)

    def usable_tiles(self, shape: Any, tiles: Iterable[Any]) -> list[Any]:
        """Those of the tiles that compile, fit in shared memory and do not spill."""
        distinct = list(dict.fromkeys(tiles))
        tasks = [(self.gpu, shape, tile) for tile in distinct]
        faults_by_tile = self.processes.starmap(_build_tile, tasks, chunksize=1)
        return [tile for tile, faults in zip(distinct, faults_by_tile, strict=True) if not faults]
