"""Times on the device, from CUDA graphs, so that they leave out Python."""

import math
import statistics
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch

_ENOUGH_MS = 30


def capture(launches: Sequence[Callable[[], Any]]) -> Any:
    for launch in launches[:2]:  # They compile and set up each layer, which a capture may not.
        launch()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for launch in launches:
            launch()
    return graph


def _replay_ms(graph: Any, count: int) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(events))


def microseconds(launches: Sequence[Callable[[], Any]]) -> float:
    """For one of the launches, which do the same work on different inputs."""
    graph = capture(launches)
    once = _replay_ms(graph, 1)
    if once < 3 * _ENOUGH_MS:
        once = _replay_ms(graph, min(max(round(_ENOUGH_MS / once), 3), 200))
    return 1e3 * once / len(launches)


def copies_past_l2(nbytes: float) -> int:
    """How many inputs of this size to take in turn, so that none is still in L2 when its turn comes again."""
    return math.ceil(3 * torch.cuda.get_device_properties(0).L2_cache_size / nbytes)


def copy_bandwidth(nbytes: int) -> float:
    source = torch.randn(nbytes // 8, device="cuda")
    target = torch.empty_like(source)
    return 2e6 * source.nbytes / microseconds([lambda: target.copy_(source)])
