"""The best tile for each tier: among those in the tables, or also among their neighbours when tuning."""

import functools
import math
import statistics
from typing import Any

from gpu_checks.bench import Bench, Work, measure
from gpu_checks.builds import Compiler
from gpu_checks.report import Report
from quant_methods.kernels.tuning.tiles import Tiers

TOLERANCE = 0.01
_GAIN = 0.98  # Anything less may be noise.
_ROUNDS = 3


def _best_tile(report: Report, bench: Bench, compiler: Compiler, limit: float, works: list[Work]) -> Any:
    times: dict[Any, float] = {}

    def fastest_of(tiles: list[Any]) -> Any:
        for tile in compiler.sound(bench.shape, [t for t in tiles if t not in times and bench.allows(t, limit)]):
            launcher = functools.partial(bench.launcher, tiers=Tiers.only(tile))
            with report.attempt(f"{bench.shape.name} up to {limit}, {tile}"):
                times[tile] = statistics.geometric_mean(measure(bench, work, launcher, TOLERANCE) for work in works)
        return min(times, key=times.__getitem__)

    best = fastest_of(bench.tiers(report.gpu).tiles)
    for _ in range(0 if report.mode != "tune" else 1 if report.rehearsal else _ROUNDS):
        found = fastest_of(bench.neighbours(best)[: 1 if report.rehearsal else None])
        if times[found] > _GAIN * times[best]:
            break
        best = found
    row = {"shape": bench.shape.name, "up to": str(limit), "tile": str(best), "µs": times[best], "tried": len(times)}
    report.add("Tiles", row)
    return best


def best_tiers(report: Report, bench: Bench, compiler: Compiler) -> Tiers[Any]:
    """They also go into the report's table."""
    tiers: Tiers[Any] = Tiers([], [])
    for limit, works in bench.samples():
        tile = _best_tile(report, bench, compiler, limit, works)
        if tiers.tiles[-1:] == [tile]:
            tiers.limits[-1] = limit
        else:
            tiers.limits.append(limit)
            tiers.tiles.append(tile)
    if tiers != bench.tiers(report.gpu):
        report.table["beats"].pop(bench.shape.name, None)  # Other tiles won that.
    report.table["tiles"][bench.shape.name] = [
        ({} if limit == math.inf else {"up_to": limit}) | tile._asdict() for limit, tile in zip(*tiers, strict=True)
    ]
    return tiers
