"""Times on the device. They come from CUDA graphs, so that they leave out Python."""

import math
import statistics
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch

# A graph is replayed for about this long, but within these counts.
_ENOUGH_MS = 30
_MIN_REPLAYS = 3
_MAX_REPLAYS = 200


def capture(launches: Sequence[Callable[[], Any]]) -> torch.cuda.CUDAGraph:
    """One graph of all the launches."""
    # Compiling, and setting up a layer, may not happen in a capture. A bench has two layers at most.
    for launch in launches[:2]:
        launch()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for launch in launches:
            launch()
    return graph


def _median_replay_ms(graph: torch.cuda.CUDAGraph, num_replays: int) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(num_replays + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(events))


def microseconds(launches: Sequence[Callable[[], Any]]) -> float:
    """The time of one of the launches, which do the same work on different inputs."""
    graph = capture(launches)
    replay_ms = _median_replay_ms(graph, 1)
    if replay_ms < _MIN_REPLAYS * _ENOUGH_MS:  # A longer replay is steady enough by itself.
        num_replays = min(max(round(_ENOUGH_MS / replay_ms), _MIN_REPLAYS), _MAX_REPLAYS)
        replay_ms = _median_replay_ms(graph, num_replays)
    return 1e3 * replay_ms / len(launches)


def copies_past_l2(nbytes: float) -> int:
    """How many inputs of this size to take in turn, so that none is still in L2 when its turn comes again."""
    return math.ceil(3 * torch.cuda.get_device_properties(0).L2_cache_size / nbytes)


def copy_bandwidth(nbytes: int) -> float:
    """The bytes that a copy reads and writes in a second. Its source and its target together take `nbytes`."""
    source = torch.randn(nbytes // 2 // torch.float32.itemsize, device="cuda")
    target = torch.empty_like(source)
    seconds = microseconds([lambda: target.copy_(source)]) / 1e6
    return (source.nbytes + target.nbytes) / seconds
