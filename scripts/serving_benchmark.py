"""What each of snug's features buys, through real servers and `vllm bench serve`, on any model and device.

Each baseline is the same server with that one feature off. Other arguments go to every server:

    python scripts/serving_benchmark.py FOLDER zai-org/GLM-5.2-FP8 --tensor-parallel-size 8 --input 8192 --output 1024

Results are kept in the folder, so a rerun goes on from there. The plot needs matplotlib.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt

from runs import checkpoint, resume

from rig.servers import PROGRAMS, samples_of, serve

# A load is a list of concurrencies. "alone" is one request. "held" is as many as the 16-bit cache holds, and "sweep"
# is these multiples of that.
_SWEEP = (0.5, 1, 2, 3)
# Each run on a server has a seed of its own, and so other prompts, so that the prefix cache never helps.
_FIRST_SEEDS = {"alone": 0, "held": 10, "sweep": 20}

Point = dict[str, float]  # The figures of one run of `vllm bench serve`.


class Server(NamedTuple):
    loads: tuple[str, ...]
    options: dict[str, str]  # These go over the user's own options of snug.
    refused_options: tuple[str, ...] = ()  # The user's options that do not apply with this feature off.
    flags: tuple[str, ...] = ()


_SERVERS = {
    "bf16_cache": Server(
        loads=("sweep",),
        options={"calibration": "off"},
        refused_options=("attention_kernels",),
        flags=("--kv-cache-dtype", "bfloat16"),
    ),
    "snug": Server(loads=("sweep", "alone", "held"), options={}),
    "int4_cache": Server(loads=("sweep",), options={}, flags=("--kv-cache-dtype", "snug_int4")),
    "guard_off": Server(loads=("held",), options={"guard": "off"}, refused_options=("checksums", "scrub_seconds")),
    "own_experts": Server(
        loads=("alone",), options={"experts": "keep"}, refused_options=("group_size", "expert_kernels")
    ),
}


_CURVES = {"int4_cache": "4-bit cache", "snug": "FP8 cache", "bf16_cache": "BF16 cache"}  # In the plot.


class Comparison(NamedTuple):
    """A row of the summary: the highest value of a figure under a load, on a server and on its baseline."""

    title: str
    baseline: str
    load: str
    figure: str
    server: str = "snug"


_COMPARISONS = (
    Comparison("FP8 cache: peak tokens/s", "bf16_cache", "sweep", "throughput"),
    Comparison("4-bit cache: peak tokens/s", "bf16_cache", "sweep", "throughput", server="int4_cache"),
    Comparison("INT4 experts: one request's tokens/s", "own_experts", "alone", "decode"),
    Comparison("INT4 experts: prefill tokens/s", "own_experts", "alone", "prefill"),
    Comparison("Guard: tokens/s", "guard_off", "held", "throughput"),
    Comparison("Guard: p95 between tokens, ms", "guard_off", "held", "p95"),
)


def bench(client: Any, folder: Path, args: argparse.Namespace, concurrency: int, seed: int) -> Point:
    """One run of `vllm bench serve`."""
    num_prompts = max(2 * concurrency, 5)
    result_file = folder / f"bench-{seed}.json"
    options = {
        "model": args.model,
        "base-url": str(client.base_url).removesuffix("/v1/"),
        "dataset-name": "random",
        "random-input-len": args.input,
        "random-output-len": args.output,
        "max-concurrency": concurrency,
        "num-prompts": num_prompts,
        "seed": seed,
        "temperature": 0,
        "metric-percentiles": 95,
        "result-dir": folder,
        "result-filename": result_file.name,
    }
    command = [PROGRAMS / "vllm", "bench", "serve", "--ignore-eos", "--save-result"]
    if "--trust-remote-code" in args.flags:  # The client loads the tokenizer too.
        command.append("--trust-remote-code")
    command += [f"--{name}={value}" for name, value in options.items()]
    subprocess.run(command, stdout=sys.stderr, check=True)
    result = json.loads(result_file.read_bytes())
    if result["completed"] < num_prompts:
        sys.exit(f"Some requests failed; see {folder / 'server.log'}.")
    return {
        "concurrency": concurrency,
        "throughput": result["output_throughput"],
        "decode": 1e3 / result["median_tpot_ms"],
        "prefill": 1e3 * args.input / result["median_ttft_ms"],
        "p95": result["p95_itl_ms"],
    }


def _flags_of(server: Server, args: argparse.Namespace) -> list[str]:
    given = args.additional_config.get("snug", {})
    options = {key: value for key, value in given.items() if key not in server.refused_options}
    additional_config = args.additional_config | {"snug": options | server.options}
    return ["--quantization", "snug", *args.flags, *server.flags, "--additional-config", json.dumps(additional_config)]


def _cache_tokens(client: Any) -> int:
    cache = next(sample.labels for sample in samples_of(client.base_url) if sample.name == "vllm:cache_config_info")
    return int(cache["num_gpu_blocks"]) * int(cache["block_size"])


def _concurrencies(load: str, num_held: int) -> list[int]:
    if load == "alone":
        return [1]
    if load == "held":
        return [num_held]
    return [round(multiple * num_held) for multiple in _SWEEP]


def measure(name: str, args: argparse.Namespace, bf16_cache_tokens: int | None) -> dict[str, Any]:
    """The tokens that the named server's cache holds, and its points under each load.

    `bf16_cache_tokens` sizes the loads. It is None for the server that has that cache itself.
    """
    server = _SERVERS[name]
    folder = args.folder.resolve() / name
    results_file = folder / "results.json"
    if results_file.exists():
        return json.loads(results_file.read_bytes())

    folder.mkdir(parents=True, exist_ok=True)
    with serve(folder, args.model, *_flags_of(server, args)) as client:
        own_tokens = _cache_tokens(client)
        num_held = max((bf16_cache_tokens or own_tokens) // (args.input + args.output), 2)
        results: dict[str, Any] = {"tokens": own_tokens}
        for load in server.loads:
            runs = enumerate(_concurrencies(load, num_held), _FIRST_SEEDS[load])
            results[load] = [bench(client, folder, args, concurrency, seed) for seed, concurrency in runs]
    results_file.write_text(json.dumps(results, indent=2))
    return results


def plot(sweeps: dict[str, list[Point]], path: Path) -> None:
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(6, 3.2), layout="constrained")
    for label, sweep in sweeps.items():
        concurrencies = [point["concurrency"] for point in sweep]
        throughputs = [point["throughput"] for point in sweep]
        axes.plot(concurrencies, throughputs, "o-", label=label)
    axes.set(xlabel="Concurrent requests", ylabel="Output tokens a second", xlim=0, ylim=0)
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def summary_of(results: dict[str, dict[str, Any]]) -> dict[str, tuple[float, float]]:
    """Each figure with its feature and without, as far as the servers that ran give it."""

    def highest(server: str, comparison: Comparison) -> float:
        return max(point[comparison.figure] for point in results[server][comparison.load])

    summary = {"FP8 cache: tokens": (results["snug"]["tokens"], results["bf16_cache"]["tokens"])}
    for comparison in _COMPARISONS:
        if comparison.server in results and comparison.baseline in results:
            summary[comparison.title] = highest(comparison.server, comparison), highest(comparison.baseline, comparison)
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("folder", type=Path, help="for the results, the plot and the servers' logs")
    parser.add_argument("model", type=checkpoint)
    parser.add_argument("--additional-config", type=json.loads, default={}, help="as JSON")
    parser.add_argument("--input", type=int, default=256, help="tokens in a prompt")
    parser.add_argument("--output", type=int, default=256, help="tokens in an answer")
    parser.add_argument(
        "--also",
        nargs="*",
        choices=("int4_cache", "guard_off", "own_experts"),
        default=["guard_off", "own_experts"],
        help="the servers beside those with a BF16 and an FP8 cache (default: guard_off own_experts)",
    )
    args, flags = parser.parse_known_args()
    args.flags = flags
    resume(args.folder, "*/results.json", vars(args) | {"folder": None})  # The folder may have been moved.

    results = {"bf16_cache": measure("bf16_cache", args, None)}
    for name in ("snug", *args.also):
        results[name] = measure(name, args, results["bf16_cache"]["tokens"])
    sweeps = {label: results[name]["sweep"] for name, label in _CURVES.items() if name in results}
    plot(sweeps, args.folder / "throughput.svg")
    summary = summary_of(results)
    (args.folder / "summary.json").write_text(json.dumps(summary, indent=2))
    print(f"{'':38}{'with':>10}{'without':>10}   ratio")
    for title, (with_feature, without) in summary.items():
        print(f"{title:38}{with_feature:10,.1f}{without:10,.1f}{with_feature / without:8.3f}")


if __name__ == "__main__":
    main()
