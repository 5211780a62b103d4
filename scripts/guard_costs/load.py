"""The guard's host time for one connector load of a long prompt. No kernel runs."""

import pickle
import statistics
from collections import Counter
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import torch
from vllm.v1.core.kv_cache_utils import KVCacheBlock

from attention_backends.guard.checksums.layout import Layer
from attention_backends.guard.geometry import Geometry
from engine_ext.guard.scheduler.audits import Audits
from engine_ext.guard.scheduler.ledger import Ledger
from engine_ext.guard.scheduler.loads import Loads
from engine_ext.guard.worker.inspector import Inspector
from quant_methods.options import Options

_REPEATS = 21


def measure(context: int, block_size: int) -> dict[str, Any]:
    """The worker's part includes torch's arithmetic, which on a GPU would be the device's."""
    groups = {0: Geometry(block_size)}
    blocks = [KVCacheBlock(block_id) for block_id in range(1, 1 + context // block_size)]
    layer = Layer([torch.zeros(1, 1, 1, block_size, 1)])
    inspector = Inspector(groups, {0: len(blocks)}, 1 + len(blocks), 1, torch.device("cpu"), {0: [layer]})
    inspector.block_worker.kernels = SimpleNamespace(record=lambda *args: None)  # type: ignore[assignment]
    ledger = Ledger(1 + len(blocks), groups)
    loads = Loads(ledger, Audits(ledger, Options()), None, Counter(), connector_verifies=False)
    request = SimpleNamespace(request_id="long", num_computed_tokens=context)
    ledger.grant(blocks)
    holding = ledger.sync_holding(request.request_id, 0, blocks)
    ledger.close_step()

    parts: dict[str, list[float]] = {"scheduler": [], "messages": [], "worker": []}
    for _ in range(_REPEATS):
        started = perf_counter()
        loads.start(holding, 0, context)
        loads.finish_async(request)
        update = ledger.close_step()
        scheduled = perf_counter()
        update = pickle.loads(pickle.dumps(update))
        sent = perf_counter()
        inspector.begin(update)
        times = (scheduled - started, sent - scheduled, perf_counter() - sent)
        for part, seconds in zip(parts.values(), times, strict=True):
            part.append(1e6 * seconds)
    return {f"{part}, µs": round(statistics.median(times)) for part, times in parts.items()}
