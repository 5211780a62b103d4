"""Times an engine's steps on the device alone.

The device sleeps before each step, while the host queues it. The step then runs without gaps, so its time is the
device's own. And if the sleep is over when the host has finished, the host has waited, in whatever way.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

_CYCLES_IN_A_MS = 2_000_000


class Step(NamedTuple):
    device_ms: float
    waited: bool  # Whether the host waited for the device.


def _recorded_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


class _Probe:
    """Stands in for two methods of one rank's worker."""

    def __init__(self, worker: Any, head_start_ms: int, meddle: Callable[[], Any] | None) -> None:
        self._execute_model = worker.execute_model
        self._sample_tokens = worker.sample_tokens
        self._head_start_ms = head_start_ms
        self._meddle = meddle
        self.events: list[tuple[torch.cuda.Event, torch.cuda.Event, bool]] = []

    def execute_model(self, scheduler_output: Any) -> Any:
        torch.cuda._sleep(self._head_start_ms * _CYCLES_IN_A_MS)
        self._start = _recorded_event()
        if self._meddle:
            self._meddle()
        return self._execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        output = self._sample_tokens(grammar_output)
        self.events.append((self._start, _recorded_event(), self._start.query()))
        return output


def _attach(worker: Any, head_start_ms: int, meddle: Callable[[], Any] | None) -> None:
    probe = _Probe(worker, head_start_ms, meddle)
    worker.execute_model = probe.execute_model
    worker.sample_tokens = probe.sample_tokens


def _detach(worker: Any) -> list[Step]:
    probe = worker.execute_model.__self__
    del worker.execute_model, worker.sample_tokens
    torch.cuda.synchronize()
    return [Step(start.elapsed_time(end), waited) for start, end, waited in probe.events]


@contextlib.contextmanager
def probing(engine: Any, head_start_ms: int, meddle: Callable[[], Any] | None = None) -> Iterator[list[Step]]:
    """Yields a list, which afterwards has the steps that were taken. `meddle` runs at the start of each.

    The engine's core must be in this process.
    """
    steps: list[Step] = []
    engine.collective_rpc(_attach, args=(head_start_ms, meddle))
    try:
        yield steps
    finally:
        steps_by_rank = engine.collective_rpc(_detach)
    for on_ranks in zip(*steps_by_rank, strict=True):
        # The rank that woke last took least, since the others' times include their wait for it.
        steps.append(Step(min(step.device_ms for step in on_ranks), any(step.waited for step in on_ranks)))
