"""What the search and the comparison need to know of a kernel."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch

from gpu_checks.timing import microseconds
from quant_methods.kernels.tuning.tiles import Gpu, Tiers

COPY, BF16 = "copy", "BF16"


class Work(NamedTuple):
    label: dict[str, int]
    cases: list[Any]  # The same work on different inputs.
    nbytes: float  # That one of them must read.
    targets: dict[str, float]  # A share of COPY's bandwidth, or a gain over the best peer whose name ends so.


class Bench(Protocol):
    shape: Any

    def tiers(self, gpu: Gpu) -> Tiers[Any]: ...

    def samples(self) -> Iterator[tuple[float, list[Work]]]:
        """For each tier, its limit and the work by which to judge a tile."""

    def allows(self, tile: Any, limit: float) -> bool: ...

    def neighbours(self, tile: Any) -> list[Any]: ...

    def work(self) -> Iterator[Work]: ...

    def launcher(self, case: Any, tiers: Tiers[Any]) -> Callable[[], torch.Tensor]: ...

    def error(self, case: Any, out: torch.Tensor) -> float:
        """Relative to the float64 reference."""


def measure(bench: Bench, work: Work, launcher: Callable[[Any], Callable[[], torch.Tensor]], tolerance: float) -> float:
    """Microseconds. Only a right result is timed."""
    launches = [launcher(case) for case in work.cases]
    work.cases[0].out.fill_(torch.nan)
    error = bench.error(work.cases[0], launches[0]())
    assert error < tolerance, f"relative error {error:.2g} at {work.label}"
    return microseconds(launches)


def relative_error(ours: torch.Tensor, expected: torch.Tensor) -> float:
    return float((ours.double() - expected.double()).norm() / expected.double().norm())


def varied(tile: Any, **ranges: tuple[int, ...]) -> list[Any]:
    """Tiles with one field a step away."""
    return [
        tile._replace(**{field: value})
        for field, values in ranges.items()
        for value in [v for v in values if v < getattr(tile, field)][-1:]
        + [v for v in values if v > getattr(tile, field)][:1]
    ]
