"""Watches the steps of an engine that runs in this process."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

_CYCLES_IN_A_MS = 2_000_000


class Step(NamedTuple):
    start: Any
    end: Any
    waited: bool  # Whether the host waited for the device.

    def device_ms(self) -> float:
        self.end.synchronize()
        return self.start.elapsed_time(self.end)


@contextlib.contextmanager
def probing(llm: Any, head_start_ms: int, meddle: Callable[[], Any] = lambda: None) -> Iterator[list[Step]]:
    """The device sleeps before each step, while the host queues it.

    The step then runs without gaps, so its time is the device's own. And if the sleep is over when the host has
    finished, the host has waited, in whatever way.
    """
    (worker,), steps = llm.collective_rpc(lambda worker: worker), []
    execute_model, sample_tokens, starts = worker.execute_model, worker.sample_tokens, []

    def execute(scheduler_output: Any) -> Any:
        torch.cuda._sleep(head_start_ms * _CYCLES_IN_A_MS)
        starts.append(_now())
        meddle()
        return execute_model(scheduler_output)

    def sample(grammar_output: Any) -> Any:
        output = sample_tokens(grammar_output)
        steps.append(Step(starts[-1], _now(), starts[-1].query()))
        return output

    with mock.patch.multiple(worker, execute_model=execute, sample_tokens=sample):
        yield steps


def _now() -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
