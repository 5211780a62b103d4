"""What each of snug's features buys, through real servers and `vllm bench serve`, on any model and device.

Each baseline is the same server with that one feature off. Other arguments go to every server:

    python scripts/serving_benchmark.py FOLDER zai-org/GLM-5.2-FP8 --tensor-parallel-size 8 --input 8192 --output 1024

Results are kept in the folder, so a rerun goes on from there. The plot needs matplotlib.
"""

import argparse
import contextlib
import json
import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
from vllm.benchmarks import serve as bench_serve
from vllm.utils.argparse_utils import FlexibleArgumentParser

from runs import checkpoint, resume

from rig.servers import samples_of, serve

# A load is a list of concurrencies. "alone" is one request. "held" is as many as the 16-bit cache holds, and "sweep"
# is some multiples of that.
# Each run on a server has a seed of its own, and so other prompts, so that the prefix cache never helps.
_FIRST_SEEDS = {"alone": 0, "held": 10, "sweep": 20}

Point = dict[str, float]  # The figures of one run of `vllm bench serve`.


class Server(NamedTuple):
    options: dict[str, str]  # These go over the user's own options of snug.
    refused_options: tuple[str, ...] = ()  # The user's options that do not apply with this feature off.
    flags: tuple[str, ...] = ()


_SERVERS = {
    "bf16_cache": Server(
        options={"calibration": "off"},
        refused_options=("attention_kernels",),
        flags=("--kv-cache-dtype", "bfloat16"),
    ),
    "snug": Server(options={}),
    "int4_cache": Server(options={}, flags=("--kv-cache-dtype", "snug_int4")),
    "guard_off": Server(options={"guard": "off"}, refused_options=("checksums", "scrub_seconds")),
    "own_experts": Server(options={"experts": "keep"}, refused_options=("group_size", "expert_kernels")),
}
_CURVES = {"int4_cache": "4-bit cache", "snug": "FP8 cache", "bf16_cache": "BF16 cache"}  # In the plot.


class Feature(NamedTuple):
    """A server and its baseline under one load. Each figure's highest value there is a row of the summary."""

    server: str
    baseline: str
    load: str
    titles: dict[str, str]  # By figure.


_FEATURES = {
    "fp8_cache": Feature("snug", "bf16_cache", "sweep", {"throughput": "FP8 cache: peak tokens/s"}),
    "int4_cache": Feature("int4_cache", "bf16_cache", "sweep", {"throughput": "4-bit cache: peak tokens/s"}),
    "experts": Feature(
        "snug",
        "own_experts",
        "alone",
        {"decode": "INT4 experts: one request's tokens/s", "prefill": "INT4 experts: prefill tokens/s"},
    ),
    "guard": Feature(
        "snug", "guard_off", "held", {"throughput": "Guard: tokens/s", "p95": "Guard: p95 between tokens, ms"}
    ),
}


def loads_by_server(features: list[Feature]) -> dict[str, set[str]]:
    """The servers that these features need, in the order in which they run."""
    loads: dict[str, set[str]] = {}
    if any(feature.load != "alone" for feature in features):
        loads["bf16_cache"] = set()  # Its cache sizes the loads.
    for feature in features:
        for server in (feature.baseline, feature.server):
            loads.setdefault(server, set()).add(feature.load)
    return loads


def bench(client: Any, folder: Path, args: argparse.Namespace, concurrency: int, seed: int) -> Point:
    """One run of `vllm bench serve`."""
    num_waves = max(2, math.ceil(5 / concurrency))  # A wave that is not full would run at a lower concurrency.
    num_prompts = num_waves * concurrency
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
        "result-filename": f"bench-{seed}.json",
    }
    flags = ["--ignore-eos", "--save-result", *(f"--{name}={value}" for name, value in options.items())]
    if "--trust-remote-code" in args.flags:  # The client loads the tokenizer too.
        flags.append("--trust-remote-code")
    parser = FlexibleArgumentParser()
    bench_serve.add_cli_args(parser)
    with contextlib.redirect_stdout(sys.stderr):
        result = bench_serve.main(parser.parse_args(flags))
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


def _concurrencies(load: str, num_held: int, multiples: list[float]) -> list[int]:
    if load == "alone":
        return [1]
    if load == "held":
        return [num_held]
    return [max(round(multiple * num_held), 1) for multiple in multiples]


def measure(name: str, loads: set[str], args: argparse.Namespace, bf16_cache_tokens: int | None) -> dict[str, Any]:
    """The tokens that the named server's cache holds, and its points under each load.

    `bf16_cache_tokens` sizes the loads. It is None until the server with that cache has run.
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
        for load in sorted(loads):
            runs = enumerate(_concurrencies(load, num_held, args.sweep), _FIRST_SEEDS[load])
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


def summary_of(features: list[Feature], results: dict[str, dict[str, Any]]) -> dict[str, tuple[float, float]]:
    """Each figure with its feature and without."""
    summary = {}
    for feature in features:
        ours, baseline = results[feature.server], results[feature.baseline]
        if feature is _FEATURES["fp8_cache"]:  # vLLM's metric does not give the tokens that a 4-bit cache holds.
            summary["FP8 cache: tokens"] = ours["tokens"], baseline["tokens"]
        for figure, title in feature.titles.items():
            best, best_without = (max(point[figure] for point in side[feature.load]) for side in (ours, baseline))
            summary[title] = best, best_without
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
        "--features",
        nargs="+",
        choices=_FEATURES,
        default=["fp8_cache", "experts", "guard"],
        help="(default: fp8_cache experts guard)",
    )
    parser.add_argument(
        "--sweep",
        nargs="+",
        type=float,
        default=[0.5, 1, 2, 3],
        help="the loads for a peak, as multiples of the requests that a BF16 cache holds (default: 0.5 1 2 3)",
    )
    args, flags = parser.parse_known_args()
    args.flags = flags
    resume(args.folder, "*/results.json", vars(args) | {"folder": None})  # The folder may have been moved.

    features = [_FEATURES[name] for name in args.features]
    results: dict[str, dict[str, Any]] = {}
    for name, loads in loads_by_server(features).items():
        results[name] = measure(name, loads, args, results.get("bf16_cache", {}).get("tokens"))
    sweeps = {label: results[name]["sweep"] for name, label in _CURVES.items() if "sweep" in results.get(name, {})}
    if sweeps:
        plot(sweeps, args.folder / "throughput.svg")
    summary = summary_of(features, results)
    (args.folder / "summary.json").write_text(json.dumps(summary, indent=2))
    print(f"{'':38}{'with':>10}{'without':>10}   ratio")
    for title, (with_feature, without) in summary.items():
        print(f"{title:38}{with_feature:10,.1f}{without:10,.1f}{with_feature / without:8.3f}")


if __name__ == "__main__":
    main()
