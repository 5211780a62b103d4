"""What the search for tiles and the comparison with peers need to know of a kernel."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch

from engine_ext.tuning.timing import capture, microseconds
from quant_methods.kernels.tuning.tiles import Gpu, Tiers

# Keys of `Work.targets`.
COPY = "copy"
BF16 = "BF16"

TOLERANCE = 0.01  # The relative error that snug's kernels must stay under.

Launch = Callable[[], torch.Tensor]  # Runs a kernel on one case, and returns its output.
Launcher = Callable[[Any], Launch]  # Prepares that for a case.


class Work(NamedTuple):
    """One size of problem, which is one row of a report."""

    label: dict[str, int]  # Its sizes, by the names of the report's columns.
    cases: list[Any]  # The same work on different inputs.
    nbytes: float  # The bytes that one case must read.
    # Under COPY, a share of a copy's bandwidth. Under any other key, a gain over the best peer whose name ends so.
    targets: dict[str, float]


class Bench(Protocol):
    """One of snug's kernels at one shape, with inputs of full size."""

    shape: Any

    def tiers(self, gpu: Gpu) -> Tiers[Any]:
        """The tiles that the tables give this shape now."""

    def samples(self) -> Iterator[tuple[float, list[Work]]]:
        """For each tier, its limit and the work by which to judge a tile."""

    def allows(self, tile: Any, limit: float) -> bool:
        """Whether the tile is worth trying in the tier that has this limit."""

    def neighbours(self, tile: Any) -> list[Any]:
        """The tiles that tuning tries after this one."""

    def work(self) -> Iterator[Work]:
        """The work on which the kernel is compared with its peers."""

    def edge_cases(self, tile: Any) -> Iterator[Any]:
        """Small cases at this shape, with ragged lengths and padding, whose every output is checked."""

    def launcher(self, case: Any, tiers: Tiers[Any]) -> Launch:
        """Prepares a launch of snug's kernel with these tiles."""

    def error(self, case: Any, out: torch.Tensor) -> float:
        """The output's error, relative to the float64 reference."""


def check_case(case: Any) -> None:
    """Against its reference: launched, and then replayed from a graph on other inputs."""
    case.fill()
    graph = capture([case.launch])  # This also launches it once, outside the graph.
    case.check()
    case.fill()  # The replay passes only if the kernel reads its lengths on the device.
    graph.replay()
    case.check()


def measure(bench: Bench, work: Work, launcher: Launcher, tolerance: float) -> float:
    """The microseconds of one launch. Only a kernel that gives the right result is timed."""
    launches = [launcher(case) for case in work.cases]
    checked_case = work.cases[0]
    checked_case.out.fill_(torch.nan)  # An earlier kernel's output must not pass for this one's.
    error = bench.error(checked_case, launches[0]())
    assert error < tolerance, f"relative error {error:.2g} at {work.label}"
    return microseconds(launches)


def relative_error(ours: torch.Tensor, expected: torch.Tensor) -> float:
    return float((ours.double() - expected.double()).norm() / expected.double().norm())


def varied(tile: Any, **ranges: tuple[int, ...]) -> list[Any]:
    """The tiles that differ from this one in one field, by one step down or up that field's ascending range."""
    tiles = []
    for field, values in ranges.items():
        present = getattr(tile, field)
        below = [value for value in values if value < present]
        above = [value for value in values if value > present]
        for value in below[-1:] + above[:1]:
            tiles.append(tile._replace(**{field: value}))
    return tiles
