"""Watches the steps of an engine that runs in this process."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

_CYCLES_IN_A_MS = 2_000_000


class Step(NamedTuple):
    start: torch.cuda.Event
    end: torch.cuda.Event
    waited: bool  # Whether the host waited for the device.

    def device_ms(self) -> float:
        self.end.synchronize()
        return self.start.elapsed_time(self.end)


def _recorded_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


@contextlib.contextmanager
def probing(llm: Any, head_start_ms: int, meddle: Callable[[], Any] | None = None) -> Iterator[list[Step]]:
    """Yields a list, to which each step of the engine is added. `meddle` runs at the start of each.

    The device sleeps before each step, while the host queues it. The step then runs without gaps, so its time is the
    device's own. And if the sleep is over when the host has finished, the host has waited, in whatever way.
    """
    (worker,) = llm.collective_rpc(lambda worker: worker)
    execute_model = worker.execute_model
    sample_tokens = worker.sample_tokens
    starts = []
    steps = []

    def sleep_and_execute(scheduler_output: Any) -> Any:
        torch.cuda._sleep(head_start_ms * _CYCLES_IN_A_MS)
        starts.append(_recorded_event())
        if meddle:
            meddle()
        return execute_model(scheduler_output)

    def sample_and_record(grammar_output: Any) -> Any:
        output = sample_tokens(grammar_output)
        start = starts[-1]
        end = _recorded_event()
        steps.append(Step(start, end, waited=start.query()))
        return output

    with mock.patch.multiple(worker, execute_model=sleep_and_execute, sample_tokens=sample_and_record):
        yield steps
