"""The Triton kernels' tile sizes, from the files in tables/. Nothing is tuned while serving.

A GPU takes the table of its architecture, over that its own if snug has one, and over that what `snug tune` has found
on this machine. A table has:

- `tiles`: for each kernel or shape, a list of tiers. A tier has a tile's fields, and `up_to`, the largest load that the
  tile is for. The last tier has no limit. Each kernel says what its load is.
- `beats`: for each shape, those of vLLM's kernels that were slower in the engine on that GPU.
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

Table = dict[str, dict[str, Any]]
_tuned: Table = {"tiles": {}, "beats": {}}  # See `adopt`.


class Gpu(NamedTuple):
    name: str
    architecture: int  # 90 for sm_90.
    multiprocessors: int


class Tiers(NamedTuple, Generic[T]):
    """A tile for each range of loads. The limits rise, and the last is infinite."""

    limits: list[float]
    tiles: list[T]

    def at(self, load: float) -> T:
        """The tile for this load."""
        return next(tile for limit, tile in zip(self.limits, self.tiles, strict=True) if load <= limit)

    @staticmethod
    def only(tile: T) -> "Tiers[T]":
        """One tile for every load."""
        return Tiers([math.inf], [tile])

    def warmed(self, run: Callable[["Tiers[T]"], object]) -> "Tiers[T]":
        """Compile every tile, by running each once. Do it in the engine's warm-up, so that no request waits for it."""
        for tile in self.tiles:
            run(Tiers.only(tile))
        return self


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":  # Triton's interpreter takes Hopper's tiles.
        return Gpu("interpreter", architecture=90, multiprocessors=2)
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.name, 10 * properties.major + properties.minor, properties.multi_processor_count)


def table_path(name: str) -> Path:
    """The file of a GPU, or of an architecture such as sm_90."""
    return TABLES / (re.sub(r"\W+", "_", name) + ".json")


def read_table(name: str) -> dict[str, Any]:
    """The table of a GPU or an architecture. It always has `tiles` and `beats`, even if there is no file."""
    table: dict[str, Any] = {"tiles": {}, "beats": {}}
    path = table_path(name)
    if path.exists():
        table |= json.loads(path.read_bytes())
    return table


def adopt(tuned: Table) -> None:
    """Puts a tuned table over the GPU's own, for the engine that this process is starting."""
    _tuned.update(tuned)


def table_of(gpu_name: str) -> Table:
    shipped = read_table(gpu_name)
    return {part: shipped[part] | _tuned[part] for part in _tuned}


def tiers_for(gpu: Gpu, make: Callable[..., T], shape: str, kernel: str) -> Tiers[T]:
    """The tiers of the shape if it has been tuned, and otherwise the kernel's. `make` builds a tile from its fields."""
    entries: dict[str, Any] = {}
    # sm_80's tiles fit the smallest shared memory, so they serve any architecture that has no table.
    for name in ("sm_80", f"sm_{gpu.architecture // 10}0"):
        entries |= read_table(name)["tiles"]
    entries |= table_of(gpu.name)["tiles"]
    tiers: Tiers[T] = Tiers(limits=[], tiles=[])
    for entry in entries.get(shape, entries[kernel]):
        fields = dict(entry)
        tiers.limits.append(fields.pop("up_to", math.inf))
        tiers.tiles.append(make(**fields))
    return tiers


def all_wins() -> dict[str, Any]:
    """The `beats` of each table that has any, by the table's name."""
    wins = {}
    for path in sorted(TABLES.glob("*.json")):
        beats = read_table(path.stem)["beats"]
        if beats:
            wins[path.stem] = beats
    return wins
