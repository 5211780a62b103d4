"""The best tile for each tier: among those in the tables, and their neighbours."""

import functools
import math
import statistics
import time
from typing import Any, NamedTuple

from engine_ext.tuning.benches.bench import TOLERANCE, Bench, Work, measure
from engine_ext.tuning.builds import Compiler
from engine_ext.tuning.report import Report
from quant_methods.kernels.tuning.tiles import Tiers

_FASTER = 0.98  # A tile must take at most this share of the best one's time. A smaller gain may be noise.


class Effort(NamedTuple):
    """How far a search goes beyond the tiles that the tables have."""

    rounds: int = 3  # Each tries the neighbours of the best tile so far.
    max_neighbours: int | None = None
    deadline: float = math.inf  # On `time.monotonic`. No round starts after it.


class _TierSearch:
    """Times tiles on the work of one tier, and none of them twice."""

    def __init__(self, report: Report, bench: Bench, compiler: Compiler, limit: float, works: list[Work]) -> None:
        self.report = report
        self.bench = bench
        self.compiler = compiler
        self.limit = limit
        self.works = works
        self.times: dict[Any, float] = {}  # Microseconds, by tile.

    def best_tile(self, effort: Effort) -> Any:
        shape = self.bench.shape
        best = self._climb_from(self._fastest_after_trying(self.bench.tiers(self.compiler.gpu).tiles), effort)
        row = {
            "shape": shape.name,
            "up to": str(self.limit),
            "tile": str(best),
            "µs": self.times[best],
            "tried": len(self.times),
        }
        self.report.add("Tiles", row)
        return best

    def _climb_from(self, best: Any, effort: Effort) -> Any:
        """Moves to the fastest neighbour for as long as that gains."""
        for _ in range(effort.rounds):
            if time.monotonic() > effort.deadline:
                break
            fastest = self._fastest_after_trying(self.bench.neighbours(best)[: effort.max_neighbours])
            if self.times[fastest] > _FASTER * self.times[best]:
                break
            best = fastest
        return best

    def _fastest_after_trying(self, tiles: list[Any]) -> Any:
        """Times those of the tiles that are new and usable, and returns the fastest of all so far."""
        shape = self.bench.shape
        candidates = [tile for tile in tiles if tile not in self.times and self.bench.allows(tile, self.limit)]
        for tile in self.compiler.usable_tiles(shape, candidates):
            launcher = functools.partial(self.bench.launcher, tiers=Tiers.only(tile))
            with self.report.attempt(f"{shape.name} up to {self.limit}, {tile}"):
                times = [measure(self.bench, work, launcher, TOLERANCE) for work in self.works]
                self.times[tile] = statistics.geometric_mean(times)
        if not self.times:
            raise RuntimeError(
                f"No tile builds without spills and gives the right result, for loads up to {self.limit}."
            )
        return min(self.times, key=lambda tile: self.times[tile])


def table_entries(tiers: Tiers[Any]) -> list[dict[str, Any]]:
    entries = []
    for limit, tile in zip(tiers.limits, tiers.tiles, strict=True):
        entry = {} if limit == math.inf else {"up_to": limit}
        entries.append(entry | tile._asdict())
    return entries


def best_tiers(report: Report, bench: Bench, compiler: Compiler, effort: Effort) -> Tiers[Any]:
    tiers: Tiers[Any] = Tiers([], [])
    for limit, works in bench.samples():
        tile = _TierSearch(report, bench, compiler, limit, works).best_tile(effort)
        if tiers.tiles and tiers.tiles[-1] == tile:  # Two tiers in a row with the same tile become one.
            tiers.limits[-1] = limit
        else:
            tiers.limits.append(limit)
            tiers.tiles.append(tile)
    return tiers
