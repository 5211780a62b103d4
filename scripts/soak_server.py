"""Holds a real server under many clients, with preemption and random disconnects. It fails on an alarm or an error."""

import argparse
import asyncio
import contextlib
import json
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import openai
import psutil

from runs import checkpoint

_SAMPLES = 30
_GROWTH = 0.01  # Of resident memory, over the last two thirds of the run.


async def _client(client: openai.AsyncOpenAI, model: str, seed: int, deadline: float, counts: Counter[str]) -> None:
    """Shares one of four prefixes with the others, and hangs up on a quarter of its requests."""
    rng = random.Random(seed)
    while time.monotonic() < deadline:
        stem = random.Random(rng.randrange(4)).choices(range(20, 250), k=rng.randint(1, 140))
        request = client.completions.create(
            model=model,
            prompt=stem + rng.choices(range(20, 250), k=rng.randint(1, 12)),
            max_tokens=rng.randint(1, 100),
            stream=True,
            extra_body={"ignore_eos": True, "cache_salt": rng.choice((None, None, None, "tenant"))},
        )
        try:
            async with (
                asyncio.timeout(rng.expovariate(1 / 3) if rng.random() < 0.25 else None),
                await request as stream,
            ):
                reasons = [chunk.choices[0].finish_reason async for chunk in stream]
            counts["completed" if reasons[-1] == "length" else "errors"] += 1
        except TimeoutError:
            counts["disconnects"] += 1
        except openai.APIError as error:
            counts["errors"] += 1
            print(error, repr(error.__cause__), file=sys.stderr)


async def _load(url: str, model: str, clients: int, seconds: float) -> tuple[Counter[str], list[int]]:
    # One limit for connecting too: on busy cores, this process can take the default 5 s to notice a connection.
    client = openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, timeout=120)
    counts, memory, deadline = Counter[str](), [], time.monotonic() + seconds
    async with asyncio.TaskGroup() as tasks:
        for seed in range(clients):
            tasks.create_task(_client(client, model, seed, deadline, counts))
        for _ in range(_SAMPLES):
            await asyncio.sleep(seconds / _SAMPLES)
            memory.append(sum(child.memory_info().rss for child in psutil.Process().children(recursive=True)) >> 20)
            print(f"{memory[-1]} MiB, {dict(counts)}", file=sys.stderr)
    return counts, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", type=checkpoint, help="(default: a tiny random one, which turns over the most requests)"
    )
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--blocks", type=int, default=160, help="of 16 tokens")
    arguments, flags = parser.parse_known_args()
    from rig.models.checkpoints import SMOL, save_tiny
    from rig.servers import samples_of, serve

    flags += ["--quantization", "snug", "--block-size", "16", "--max-model-len", "256"]
    flags += ["--num-gpu-blocks-override", str(arguments.blocks)]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = arguments.model or save_tiny(folder / "model")
        client = stack.enter_context(serve(folder, model, "--tokenizer", arguments.model or SMOL, *flags))
        url = str(client.base_url)
        counts, memory = asyncio.run(_load(url, model, arguments.clients, 60 * arguments.minutes))
        metrics = Counter[str]()
        for sample in samples_of(url):
            if sample.name.startswith(("vllm:snug", "vllm:num_preemptions")) and not sample.name.endswith("_created"):
                metrics[sample.name.removesuffix("_total")] += sample.value
        logged = [line for line in Path(folder, "server.log").read_text().splitlines() if " ERROR " in line]
    settled = memory[_SAMPLES // 3 :]
    failures = {
        "an alarm": metrics["vllm:snug_violations"],
        "an error": counts["errors"] or logged,
        "growing memory": settled[-1] > settled[0] * (1 + _GROWTH),
        "no preemption": not metrics["vllm:num_preemptions"],
        "no disconnect": not counts["disconnects"],
    }
    result: dict[str, Any] = {**counts, **metrics, "resident MiB": memory, "logged errors": logged[:10]}
    print(json.dumps(result))
    if failed := [name for name, happened in failures.items() if happened]:
        sys.exit(f"The soak failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
