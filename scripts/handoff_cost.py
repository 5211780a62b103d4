"""What converting and verifying a handoff add to the time to the first token, with two real pools over NIXL."""

import argparse
import contextlib
import json
import os
import statistics
from time import perf_counter
from typing import Any

os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

from engine_ext.handoff.checksums import HeadSummer, Pending
from engine_ext.handoff.decode.scheduler import DecodeSide
from engine_ext.handoff.prefill.scheduler import PrefillSide
from engine_ext.handoff.prefill.sender import Sender
from engine_ext.handoff.scheduler import PoolScheduler
from guard_costs.stopwatch import Stopwatch

from rig.models.checkpoints import GRANITE, random_tokens
from rig.pools import Prefiller, decode, pair

_PARTS: dict[str, list[tuple[type, str]]] = {
    "conversion": [(Sender, "stage")],
    "checksums": [(HeadSummer, "start"), (Pending, "read")],
    "parameters": [(PrefillSide, "update_connector_output"), (DecodeSide, "screen"), (PoolScheduler, "_verify")],
}
_watch = Stopwatch()  # Each pool's process has its own.


def _attach(_: Any) -> None:
    for part, methods in _PARTS.items():
        for owner, name in methods:
            setattr(owner, name, _watch.timed(part, getattr(owner, name)))


def _take(_: Any) -> dict[str, float]:
    seconds = dict(_watch.seconds)
    _watch.reset()
    return seconds


def _handoff(prefiller: Any, traffic: Any, name: str, prompt: list[int]) -> dict[str, float]:
    started = perf_counter()
    decode(traffic, name, prompt, prefiller.prefill(prompt), 1)
    while name not in traffic.outputs:
        traffic.step()
    total, pools = perf_counter() - started, (prefiller.call(_take), _take(traffic))
    assert traffic.finish()[name].finish_reason == "length"
    parts = {f"{part}, ms": 1e3 * sum(pool.get(part, 0) for pool in pools) for part in _PARTS}
    ours = sum(parts.values()) / 1e3
    return {"first token, s": total, **parts, "added, %": 100 * ours / (total - ours)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--tokens", type=int, default=4096, help="in a prompt")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    settings = {"defaults": {}, "max_model_len": arguments.tokens + 1}
    with (
        contextlib.closing(Prefiller()) as prefiller,
        pair(prefiller, arguments.model, None, settings, **settings) as pool,
    ):
        prefiller.call(_attach)
        _attach(pool)
        _handoff(prefiller, pool, "handshake", random_tokens(0, 8))
        rounds = [
            _handoff(prefiller, pool, str(seed), random_tokens(seed + 1, arguments.tokens))
            for seed in range(arguments.rounds)
        ]
    print(json.dumps({key: round(statistics.median(found[key] for found in rounds), 3) for key in rounds[0]}, indent=2))


if __name__ == "__main__":
    main()
