"""What converting and verifying a handoff add to the time to the first token, with two real pools over NIXL."""

import argparse
import contextlib
import json
import os
import statistics
from time import perf_counter
from typing import Any

os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")  # It logs to stdout, which is for the result.

from engine_ext.handoff.checksums import Checksummer, PendingChecksums
from engine_ext.handoff.decode.scheduler import DecodeSide
from engine_ext.handoff.prefill.scheduler import PrefillSide
from engine_ext.handoff.prefill.sender import Sender
from engine_ext.handoff.scheduler import PoolScheduler
from guard_costs.stopwatch import Stopwatch

from rig.models.checkpoints import GRANITE, random_tokens
from rig.pools import Prefiller, decode, pair

# The methods whose time counts towards each part. A call within another counts for its own part alone.
_TIMED_METHODS: dict[str, list[tuple[type, str]]] = {
    "conversion": [(Sender, "stage")],
    "checksums": [(Checksummer, "start"), (PendingChecksums, "read")],
    "parameters": [
        (PrefillSide, "update_connector_output"),
        (DecodeSide, "screen"),
        (PoolScheduler, "_verify_arrivals"),
    ],
}
_stopwatch = Stopwatch()  # Each pool's process has its own.


def _start_timing(_pool: Any) -> None:
    for part, methods in _TIMED_METHODS.items():
        for owner, name in methods:
            setattr(owner, name, _stopwatch.timed(part, getattr(owner, name)))


def _take_seconds(_pool: Any) -> dict[str, float]:
    seconds = dict(_stopwatch.seconds)
    _stopwatch.reset()
    return seconds


def _time_handoff(prefiller: Any, decode_pool: Any, name: str, prompt: list[int]) -> dict[str, float]:
    started = perf_counter()
    parameters = prefiller.prefill(prompt)
    decode(decode_pool, name, prompt, parameters, tokens=1)
    while name not in decode_pool.outputs:
        decode_pool.step()
    total_seconds = perf_counter() - started
    prefill_seconds = prefiller.call(_take_seconds)
    decode_seconds = _take_seconds(decode_pool)
    assert decode_pool.finish()[name].finish_reason == "length"

    figures = {"first token, s": total_seconds}
    added_seconds = 0.0
    for part in _TIMED_METHODS:
        seconds = prefill_seconds.get(part, 0) + decode_seconds.get(part, 0)
        figures[f"{part}, ms"] = 1e3 * seconds
        added_seconds += seconds
    figures["added, %"] = 100 * added_seconds / (total_seconds - added_seconds)
    return figures


def _time_rounds(model: str, num_tokens: int, num_rounds: int) -> list[dict[str, float]]:
    settings = {"defaults": {}, "max_model_len": num_tokens + 1}
    with (
        contextlib.closing(Prefiller()) as prefiller,
        pair(prefiller, model, prefill=settings, **settings) as decode_pool,
    ):
        prefiller.call(_start_timing)
        _start_timing(decode_pool)
        _time_handoff(prefiller, decode_pool, "handshake", random_tokens(0, 8))  # Only the first handoff has one.
        rounds = []
        for index in range(num_rounds):
            prompt = random_tokens(index + 1, num_tokens)
            rounds.append(_time_handoff(prefiller, decode_pool, str(index), prompt))
    return rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--tokens", type=int, default=4096, help="in a prompt")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    rounds = _time_rounds(arguments.model, arguments.tokens, arguments.rounds)
    medians = {}
    for key in rounds[0]:
        median = statistics.median(figures[key] for figures in rounds)
        medians[key] = round(median, 3)
    print(json.dumps(medians, indent=2))


if __name__ == "__main__":
    main()
