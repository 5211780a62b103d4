"""The Triton kernels' tile sizes, from the files in tables/. Nothing is tuned while serving.

A GPU takes the table of its architecture, and over that its own, which scripts/gpu_check.py writes. A table's `tiles`
give each kernel or shape a list of tiers. Its `faster` names the shapes that beat vLLM's kernels in the engine.
"""

import functools
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import torch

TABLES = Path(__file__).with_name("tables")
T = TypeVar("T")


class Gpu(NamedTuple):
    name: str
    architecture: int
    multiprocessors: int


class Tiers(NamedTuple, Generic[T]):
    limits: list[float]
    tiles: list[T]

    def at(self, size: float) -> T:
        return next(tile for limit, tile in zip(self.limits, self.tiles, strict=True) if size <= limit)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu("interpreter", 90, 2)
    found = torch.cuda.get_device_properties(device)
    return Gpu(found.name, 10 * found.major + found.minor, found.multi_processor_count)


def table_name(gpu: Gpu) -> str:
    return re.sub(r"\W+", "_", gpu.name) + ".json"


@functools.cache
def table_of(gpu: Gpu) -> dict[str, Any]:
    """sm_80's tiles fit the smallest shared memory, so they serve any architecture that has no table."""
    names = ["sm_80.json", f"sm_{gpu.architecture // 10}0.json", table_name(gpu)]
    tables = [json.loads((TABLES / name).read_bytes()) for name in names if (TABLES / name).exists()]
    tiles = {kernel: tiers for table in tables for kernel, tiers in table["tiles"].items()}
    return {"tiles": tiles, "faster": tables[-1].get("faster", [])}


def tiers_for(gpu: Gpu, make: Callable[..., T], shape: str, kernel: str) -> Tiers[T]:
    """Those of the shape if it has been tuned, else the kernel's. The last tier has no limit."""
    tiles = table_of(gpu)["tiles"]
    tiers = [dict(tier) for tier in tiles.get(shape, tiles[kernel])]
    return Tiers([tier.pop("up_to", math.inf) for tier in tiers], [make(**tier) for tier in tiers])


def is_faster(gpu: Gpu, shape: str) -> bool:
    return shape in table_of(gpu)["faster"]
