"""Compiles on every core at once, into Triton's cache. That is most of a run's work."""

import multiprocessing
import os
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, Self
from unittest import mock

from gpu_checks.plan import Plan
from quant_methods.kernels.tuning.tiles import Gpu

from rig.kernels.compiling import builds_of, faults_of
from rig.kernels.kernel_cases import build_case


def _faults(gpu: Gpu, case: Any) -> list[str]:
    try:
        return [fault for build in builds_of(case, gpu.architecture) for fault in faults_of(build, gpu.architecture)]
    except Exception as error:  # The compiler's, for a tile that it cannot lay out.
        return [type(error).__name__]


def _build_tile(gpu: Gpu, shape: Any, tile: Any) -> list[str]:
    return _faults(gpu, build_case(shape, tile))


def _build_case(gpu: Gpu, cases: Callable[..., Any], index: int) -> None:
    _faults(gpu, next(islice(cases(device="meta"), index, None))[1])


class Compiler:
    def __init__(self, gpu: Gpu, plan: Plan) -> None:
        self.gpu, self.limit = gpu, 1 if plan.rehearsal else None
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES=""):
            self.pool = multiprocessing.get_context("spawn").Pool(min(len(os.sched_getaffinity(0)), 16))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.pool.terminate()

    def prepare(self, cases: Callable[..., Any]) -> None:
        count = len(list(islice(cases(device="meta"), self.limit)))
        self.pool.starmap(_build_case, [(self.gpu, cases, index) for index in range(count)], 1)

    def sound(self, shape: Any, tiles: Iterable[Any]) -> list[Any]:
        """Those that compile, fit in shared memory and do not spill."""
        tiles = list(dict.fromkeys(tiles))
        faults = self.pool.starmap(_build_tile, [(self.gpu, shape, tile) for tile in tiles], 1)
        return [tile for tile, found in zip(tiles, faults, strict=True) if not found]
