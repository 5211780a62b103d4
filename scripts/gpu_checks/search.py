"""The best tile for each tier: among those in the tables, and when tuning also among their neighbours."""

import functools
import math
import statistics
from typing import Any

from gpu_checks.bench import TOLERANCE, Bench, Work, measure
from gpu_checks.builds import Compiler
from gpu_checks.report import Report
from quant_methods.kernels.tuning.tiles import Tiers

_FASTER = 0.98  # A tile must take at most this share of the best one's time. A smaller gain may be noise.
_ROUNDS = 3


class _TierSearch:
    """Times tiles on the work of one tier, and none of them twice."""

    def __init__(self, report: Report, bench: Bench, compiler: Compiler, limit: float, works: list[Work]) -> None:
        self.report = report
        self.bench = bench
        self.compiler = compiler
        self.limit = limit
        self.works = works
        self.times: dict[Any, float] = {}  # Microseconds, by tile.

    def best_tile(self) -> Any:
        shape = self.bench.shape
        best = self._fastest_after_trying(self.bench.tiers(self.report.gpu).tiles)
        if self.report.mode == "tune":
            best = self._climb_from(best)
        row = {
            "shape": shape.name,
            "up to": str(self.limit),
            "tile": str(best),
            "µs": self.times[best],
            "tried": len(self.times),
        }
        self.report.add("Tiles", row)
        return best

    def _climb_from(self, best: Any) -> Any:
        """Moves to the fastest neighbour for as long as that gains. A rehearsal tries a single neighbour."""
        num_rounds = 1 if self.report.rehearsal else _ROUNDS
        for _ in range(num_rounds):
            neighbours = self.bench.neighbours(best)
            if self.report.rehearsal:
                neighbours = neighbours[:1]
            fastest = self._fastest_after_trying(neighbours)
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
        return min(self.times, key=lambda tile: self.times[tile])


def _table_entries(tiers: Tiers[Any]) -> list[dict[str, Any]]:
    entries = []
    for limit, tile in zip(tiers.limits, tiers.tiles, strict=True):
        entry = {} if limit == math.inf else {"up_to": limit}
        entries.append(entry | tile._asdict())
    return entries


def best_tiers(report: Report, bench: Bench, compiler: Compiler) -> Tiers[Any]:
    """Finds the shape's best tiles, and puts them in the report's table too."""
    tiers: Tiers[Any] = Tiers([], [])
    for limit, works in bench.samples():
        tile = _TierSearch(report, bench, compiler, limit, works).best_tile()
        if tiers.tiles and tiers.tiles[-1] == tile:  # Two tiers in a row with the same tile become one.
            tiers.limits[-1] = limit
        else:
            tiers.limits.append(limit)
            tiers.tiles.append(tile)
    if tiers != bench.tiers(report.gpu):
        report.table["beats"].pop(bench.shape.name, None)  # Those wins belonged to other tiles.
    report.table["tiles"][bench.shape.name] = _table_entries(tiers)
    return tiers
