"""Holds a real server under many clients, with preemption and random disconnects. It fails on an alarm or an error."""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import openai
import psutil

from runs import checkpoint

from rig.servers import samples_of, serve

_TOKEN_IDS = range(20, 250)  # Any vocabulary has these.
_NUM_PREFIXES = 4
_IMPATIENT_SHARE = 0.25  # Of the requests. Each hangs up at a random time, unless its answer comes first.
_MEAN_PATIENCE_SECONDS = 3

_NUM_MEMORY_SAMPLES = 30
_ALLOWED_GROWTH = 0.01  # Of resident memory, over the last two thirds of the run.


class Findings(NamedTuple):
    outcomes: Counter[str]  # How many requests were "completed", "disconnects" and "errors".
    resident_mib: list[int]  # The server's memory, at even times.
    metrics: Counter[str]
    logged_errors: list[str]


def _random_request(rng: random.Random, model: str) -> dict[str, Any]:
    """Its prompt begins with some part of one of the prefixes that all clients share."""
    prefix_rng = random.Random(rng.randrange(_NUM_PREFIXES))
    prefix = prefix_rng.choices(_TOKEN_IDS, k=rng.randint(1, 140))
    ending = rng.choices(_TOKEN_IDS, k=rng.randint(1, 12))
    return {
        "model": model,
        "prompt": prefix + ending,
        "max_tokens": rng.randint(1, 100),
        "extra_body": {"ignore_eos": True, "cache_salt": rng.choice((None, None, None, "tenant"))},
    }


async def _outcome_of(client: openai.AsyncOpenAI, request: dict[str, Any], patience: float | None) -> str:
    try:
        async with asyncio.timeout(patience), await client.completions.create(stream=True, **request) as stream:
            finish_reasons = [chunk.choices[0].finish_reason async for chunk in stream]
    except TimeoutError:
        return "disconnects"
    except openai.APIError as error:
        print(error, repr(error.__cause__), file=sys.stderr)
        return "errors"
    return "completed" if finish_reasons[-1] == "length" else "errors"


async def _send_until(
    deadline: float, client: openai.AsyncOpenAI, model: str, seed: int, outcomes: Counter[str]
) -> None:
    """One client, which sends one request at a time."""
    rng = random.Random(seed)
    while time.monotonic() < deadline:
        request = _random_request(rng, model)
        is_impatient = rng.random() < _IMPATIENT_SHARE
        patience = rng.expovariate(1 / _MEAN_PATIENCE_SECONDS) if is_impatient else None
        outcome = await _outcome_of(client, request, patience)
        outcomes[outcome] += 1


def _resident_mib() -> int:
    """Of the server, whose processes are all the children of this one."""
    return sum(child.memory_info().rss for child in psutil.Process().children(recursive=True)) >> 20


async def _apply_load(url: str, model: str, num_clients: int, seconds: float) -> tuple[Counter[str], list[int]]:
    """Returns the requests' outcomes, and the samples of the server's memory."""
    # This timeout is for connecting too. On busy cores, this process can need more than the default 5 s for that.
    client = openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, timeout=120)
    deadline = time.monotonic() + seconds
    outcomes: Counter[str] = Counter()
    resident_mib = []
    async with asyncio.TaskGroup() as tasks:
        for seed in range(num_clients):
            tasks.create_task(_send_until(deadline, client, model, seed, outcomes))
        for _ in range(_NUM_MEMORY_SAMPLES):
            await asyncio.sleep(seconds / _NUM_MEMORY_SAMPLES)
            resident_mib.append(_resident_mib())
            print(f"{resident_mib[-1]} MiB, {dict(outcomes)}", file=sys.stderr)
    return outcomes, resident_mib


def _read_metrics(url: str) -> Counter[str]:
    """snug's metrics and the preemptions, each summed over its labels."""
    metrics: Counter[str] = Counter()
    for sample in samples_of(url):
        if sample.name.startswith(("vllm:snug", "vllm:num_preemptions")) and not sample.name.endswith("_created"):
            metrics[sample.name.removesuffix("_total")] += sample.value
    return metrics


def soak(folder: Path, args: argparse.Namespace, user_flags: list[str]) -> Findings:
    from rig.models.checkpoints import SMOL, save_tiny  # Imported late, so that --help does not wait for torch.

    model = args.model or save_tiny(folder / "model")
    flags = ["--tokenizer", args.model or SMOL, "--quantization", "snug", "--max-model-len", "256"]
    flags += ["--num-gpu-blocks-override", str(args.blocks), *user_flags]
    # By default both ends drop an idle connection after 5 s, so on busy cores a request may meet one that is closing.
    with serve(folder, model, *flags, VLLM_HTTP_TIMEOUT_KEEP_ALIVE="600") as client:
        url = str(client.base_url)
        outcomes, resident_mib = asyncio.run(_apply_load(url, model, args.clients, 60 * args.minutes))
        metrics = _read_metrics(url)
        log = (folder / "server.log").read_text()
    logged_errors = [line for line in log.splitlines() if " ERROR " in line]
    return Findings(outcomes, resident_mib, metrics, logged_errors)


def failures_in(findings: Findings) -> list[str]:
    """A soak also fails if its load was too light to test anything."""
    settled_mib = findings.resident_mib[_NUM_MEMORY_SAMPLES // 3]
    has_happened = {
        "an alarm": findings.metrics["vllm:snug_violations"] > 0,
        "an error": findings.outcomes["errors"] > 0 or bool(findings.logged_errors),
        "growing memory": findings.resident_mib[-1] > settled_mib * (1 + _ALLOWED_GROWTH),
        "no preemption": findings.metrics["vllm:num_preemptions"] == 0,
        "no disconnect": findings.outcomes["disconnects"] == 0,
    }
    return [failure for failure in has_happened if has_happened[failure]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", type=checkpoint, help="(default: a tiny random one, which turns over the most requests)"
    )
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--blocks", type=int, default=160, help="of the cache")
    args, user_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        findings = soak(Path(folder), args, user_flags)
    summary = {
        **findings.outcomes,
        **findings.metrics,
        "resident MiB": findings.resident_mib,
        "logged errors": findings.logged_errors[:10],
    }
    print(json.dumps(summary))
    failures = failures_in(findings)
    if failures:
        sys.exit(f"The soak failed: {', '.join(failures)}.")


if __name__ == "__main__":
    main()
