"""Compiles kernels on every core at once, into Triton's cache. Compiling is most of a run's work."""

import multiprocessing
import os
from collections.abc import Callable, Iterable
from typing import Any, Self
from unittest import mock

import torch

from engine_ext.tuning.cases.attention import AttentionCase, AttentionShape, empty_cache
from engine_ext.tuning.cases.experts import ExpertsCase, Weights
from engine_ext.tuning.cases.int4 import Int4Shape, int4_case
from engine_ext.tuning.compiling import builds_of, faults_of
from quant_methods.kernels.linear.cuda_int4 import CudaPanels
from quant_methods.kernels.tuning.tiles import Gpu, Tiers

_MAX_PROCESSES = 16


def build_case(shape: Any, tile: Any) -> Any:
    """A full-size case on the meta device, which serves to compile."""
    if isinstance(shape, AttentionShape):
        return AttentionCase(shape, empty_cache(shape, 64, "meta"), [1] * 4, 256, Tiers.only(tile))
    if isinstance(shape, Int4Shape):
        return int4_case(shape, [1] * 4, 256, Tiers.only(tile), "meta")
    weights = Weights(shape, torch.bfloat16, "meta", local=1)  # Laying out each would take seconds.
    weights.panels = [CudaPanels(*(tensor.expand(shape.experts, -1, -1) for tensor in part)) for part in weights.panels]
    return ExpertsCase(weights, 16, tile)


def build(gpu: Gpu, case: Any) -> list[str]:
    """Compiles the case's kernels, and returns the reasons not to use them."""
    faults = []
    try:
        for kernel in builds_of(case, gpu.architecture):
            faults += faults_of(kernel, gpu.architecture)
    except Exception as error:  # The compiler raises for a tile that it cannot lay out.
        return [type(error).__name__]
    return faults


def _build_tile(gpu: Gpu, shape: Any, tile: Any) -> list[str]:
    return build(gpu, build_case(shape, tile))


class Compiler:
    """Processes that compile for the GPU without using it."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        num_processes = min(len(os.sched_getaffinity(0)), _MAX_PROCESSES)
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES=""):
            self._processes = multiprocessing.get_context("spawn").Pool(num_processes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._processes.terminate()

    def run(self, function: Callable[..., Any], tasks: Iterable[tuple[Any, ...]]) -> list[Any]:
        """Calls the function with the GPU and then each task's arguments."""
        return self._processes.starmap(function, [(self.gpu, *task) for task in tasks], chunksize=1)

    def usable_tiles(self, shape: Any, tiles: Iterable[Any]) -> list[Any]:
        """Those of the tiles that compile, fit in shared memory and do not spill."""
        distinct = list(dict.fromkeys(tiles))
        faults_by_tile = self.run(_build_tile, [(shape, tile) for tile in distinct])
        return [tile for tile, faults in zip(distinct, faults_by_tile, strict=True) if not faults]
