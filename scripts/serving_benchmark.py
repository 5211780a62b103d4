"""What each of snug's three features buys, through real servers and `vllm bench serve`, on any model and device.

Each baseline is the same server with that one feature off. Other arguments go to every server:

    python scripts/serving_benchmark.py FOLDER zai-org/GLM-5.2-FP8 --tensor-parallel-size 8 --input 8192 --output 1024

Results are kept in the folder, so a rerun goes on from there. The plot needs matplotlib.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from runs import checkpoint, resume

from rig.servers import PROGRAMS, samples_of, serve

_SWEEP = (0.5, 1, 2, 3)  # Of the requests that the 16-bit cache holds.
_SERVERS = {  # The first one's cache sets the sweep.
    "bf16_cache": (["--kv-cache-dtype", "bfloat16"], {"calibration": "off"}, ["sweep"]),
    "snug": ([], {}, ["sweep", "alone", "held"]),
    "guard_off": ([], {"guard": "off"}, ["held"]),
    "own_experts": ([], {"experts": "keep"}, ["alone"]),
}
_IDLE = {  # Options that a server would refuse, with its feature off.
    "bf16_cache": {"attention_kernels"},
    "guard_off": {"checksums", "scrub_seconds"},
    "own_experts": {"group_size", "expert_kernels"},
}


def bench(client: Any, folder: Path, args: argparse.Namespace, concurrency: int, seed: int) -> dict[str, float]:
    """Each seed gives other prompts, so that the prefix cache never helps."""
    options = {
        "model": args.model,
        "base-url": str(client.base_url).removesuffix("/v1/"),
        "dataset-name": "random",
        "random-input-len": args.input,
        "random-output-len": args.output,
        "max-concurrency": concurrency,
        "num-prompts": max(2 * concurrency, 5),
        "seed": seed,
        "temperature": 0,
        "metric-percentiles": 95,
        "result-dir": folder,
        "result-filename": (file := f"bench-{seed}.json"),
    }
    flags = ["--ignore-eos", "--save-result", *(flag for flag in args.flags if flag == "--trust-remote-code")]
    command = [PROGRAMS / "vllm", "bench", "serve", *flags, *(f"--{name}={value}" for name, value in options.items())]
    subprocess.run(command, stdout=sys.stderr, check=True)
    if (found := json.loads((folder / file).read_bytes()))["completed"] < options["num-prompts"]:
        sys.exit(f"Some requests failed; see {folder / 'server.log'}.")
    return {
        "concurrency": concurrency,
        "throughput": found["output_throughput"],
        "decode": 1e3 / found["median_tpot_ms"],
        "prefill": 1e3 * args.input / found["median_ttft_ms"],
        "p95": found["p95_itl_ms"],
    }


def measure(name: str, args: argparse.Namespace, tokens: int | None) -> dict[str, Any]:
    """`tokens` are those of the 16-bit cache."""
    (flags, options, loads), folder = _SERVERS[name], args.folder.resolve() / name
    given = args.additional_config.get("snug", {})
    kept = {key: given[key] for key in given.keys() - _IDLE.get(name, set())}
    flags = [*flags, "--additional-config", json.dumps(args.additional_config | {"snug": kept | options})]
    if not (file := folder / "results.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with serve(folder, args.model, "--quantization", "snug", *args.flags, *flags) as client:
            cache = next(one.labels for one in samples_of(client.base_url) if one.name == "vllm:cache_config_info")
            found: dict[str, Any] = {"tokens": int(cache["num_gpu_blocks"]) * int(cache["block_size"])}
            held = max((tokens or found["tokens"]) // (args.input + args.output), 2)
            points = {"alone": [1], "held": [held], "sweep": [round(share * held) for share in _SWEEP]}
            for load in loads:
                first = 10 * list(points).index(load)
                found[load] = [bench(client, folder, args, *point[::-1]) for point in enumerate(points[load], first)]
        file.write_text(json.dumps(found, indent=2))
    return json.loads(file.read_bytes())


def plot(sweeps: dict[str, list[dict[str, float]]], path: Path) -> None:
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(6, 3.2), layout="constrained")
    for label, sweep in sweeps.items():
        axes.plot(*([point[key] for point in sweep] for key in ("concurrency", "throughput")), "o-", label=label)
    axes.set(xlabel="Concurrent requests", ylabel="Output tokens a second", xlim=0, ylim=0)
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("folder", type=Path, help="for the results, the plot and the servers' logs")
    parser.add_argument("model", type=checkpoint)
    parser.add_argument("--additional-config", type=json.loads, default={}, help="as JSON")
    parser.add_argument("--input", type=int, default=256, help="tokens in a prompt")
    parser.add_argument("--output", type=int, default=256, help="tokens in an answer")
    args, flags = parser.parse_known_args()
    args.flags = flags
    resume(args.folder, "*/results.json", vars(args) | {"folder": None})
    results: dict[str, Any] = {}
    for name in _SERVERS:
        results[name] = measure(name, args, results["bf16_cache"]["tokens"] if results else None)
    ours, wide = results["snug"], results["bf16_cache"]
    plot({"FP8 cache": ours["sweep"], "BF16 cache": wide["sweep"]}, args.folder / "throughput.svg")
    print(f"{'':38}{'with':>10}{'without':>10}   ratio")
    rows = {"FP8 cache: tokens": (ours["tokens"], wide["tokens"])}
    for title, baseline, load, key in (
        ("FP8 cache: peak tokens/s", "bf16_cache", "sweep", "throughput"),
        ("INT4 experts: one request's tokens/s", "own_experts", "alone", "decode"),
        ("INT4 experts: prefill tokens/s", "own_experts", "alone", "prefill"),
        ("Guard: tokens/s", "guard_off", "held", "throughput"),
        ("Guard: p95 between tokens, ms", "guard_off", "held", "p95"),
    ):
        rows[title] = tuple(max(point[key] for point in side[load]) for side in (ours, results[baseline]))
    for title, (on, off) in rows.items():
        print(f"{title:38}{on:10,.1f}{off:10,.1f}{on / off:8.3f}")


if __name__ == "__main__":
    main()
