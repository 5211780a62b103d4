"""The sizes of the work on which kernels are timed."""

from dataclasses import dataclass
from typing import NamedTuple


class Load(NamedTuple):
    batch: int
    context: int


@dataclass(frozen=True)
class Plan:
    batches: tuple[int, ...]  # In ascending order. The last is the tokens in a step of prefill.
    contexts: tuple[int, ...]  # In ascending order.
    typical: Load
    cache_bytes: int  # The size of the KV cache.
    steps: int  # How many steps one measurement of an engine takes.
