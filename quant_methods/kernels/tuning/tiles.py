"""The Triton kernels' tile sizes, from the files in tables/. Nothing is tuned while serving.

A GPU takes the table of its architecture, and over that its own, which scripts/gpu_check.py writes. A table's `tiles`
give each kernel or shape a list of tiers. Its `beats` gives a shape those of vLLM's kernels that were slower in the
engine on that GPU.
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

    @staticmethod
    def only(tile: T) -> "Tiers[T]":
        return Tiers([math.inf], [tile])

    def warmed(self, run: Callable[["Tiers[T]"], object]) -> "Tiers[T]":
        """Builds every tile. An engine's first call is its warm-up's, so no request waits for the compiler."""
        for tile in self.tiles:
            run(Tiers.only(tile))
        return self


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu("interpreter", 90, 2)
    found = torch.cuda.get_device_properties(device)
    return Gpu(found.name, 10 * found.major + found.minor, found.multi_processor_count)


def table_path(name: str) -> Path:
    """Of a GPU, or of an architecture such as sm_90."""
    return TABLES / (re.sub(r"\W+", "_", name) + ".json")


def read_table(name: str) -> dict[str, Any]:
    return {"tiles": {}, "beats": {}} | (json.loads(table_path(name).read_bytes()) if table_path(name).exists() else {})


def tiers_for(gpu: Gpu, make: Callable[..., T], shape: str, kernel: str) -> Tiers[T]:
    """Those of the shape if it has been tuned, else the kernel's. The last tier has no limit."""
    tiles: dict[str, Any] = {}
    # sm_80's tiles fit the smallest shared memory, so they serve any architecture that has no table.
    for name in ("sm_80", f"sm_{gpu.architecture // 10}0", gpu.name):
        tiles |= read_table(name)["tiles"]
    tiers = tiles.get(shape, tiles[kernel])
    return Tiers([tier.pop("up_to", math.inf) for tier in tiers], [make(**tier) for tier in tiers])


def all_wins() -> dict[str, Any]:
    return {path.stem: beats for path in sorted(TABLES.glob("*.json")) if (beats := read_table(path.stem)["beats"])}
