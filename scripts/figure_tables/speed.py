"""Speed: each feature in a server, snug beside llama.cpp, and where a step goes."""

import json
import shutil
import statistics

from cpu_benchmark import CLONE, MODEL
from figure_tables.markdown import Rows, judged, with_error, with_interval
from figure_tables.run import Run

_CACHE_BYTES = 96 << 20
_SHORT = ("--input", 128, "--output", 128, "--max-model-len", 512)
_LONG = ("--input", 256, "--output", 768, "--max-model-len", 1024)
_FEATURE_TARGETS = {
    "FP8 cache: tokens": 2.0,
    "FP8 cache: peak tokens/s": 1.41,
    "4-bit cache: peak tokens/s": 1.7,
    "INT4 experts: one request's tokens/s": 1.4,
    "INT4 experts: prefill tokens/s": 1.0,
}
_LLAMA_CPP_TARGETS = {
    "prefill": ("Prefill", 2.0),
    "decode_8": ("Decode of eight", 2.0),
    "decode_1": ("Decode of one", 1.2),
}
_ATTENTION_TARGET = 0.5  # Of the memory's speed, at the long context.
_LONG_CONTEXT = "1x5120"


def _middle(pairs: list[tuple[float, float]], target: float) -> list[str]:
    """The run with the middle ratio, that ratio, the range of all, and the target."""
    ratios = [ours / theirs for ours, theirs in pairs]
    ratio = statistics.median_low(ratios)
    ours, theirs = pairs[ratios.index(ratio)]
    runs = f"{min(ratios):.2f} to {max(ratios):.2f}" if len(pairs) > 1 else "One run"
    return [f"{ours:,.1f}", f"{theirs:,.1f}", judged(f"{ratio:.2f}", ratio >= target), runs, f"{target:g}"]


def _served(run: Run, name: str, *flags: object) -> Rows:
    summaries = []
    for number in range(run.num_runs):
        folder = run.folder / f"{name}-{number}"
        run.script(folder.name, "serving_benchmark", folder, MODEL, "--kv-cache-memory-bytes", _CACHE_BYTES, *flags)
        summaries.append(json.loads((folder / "summary.json").read_bytes()))
    rows = [["", "With", "Without", "Ratio", "The runs", "Target"]]
    for title, target in _FEATURE_TARGETS.items():
        if title in summaries[0]:
            rows.append([title, *_middle([summary[title] for summary in summaries], target)])
    return rows


def experts(run: Run) -> Rows:
    return _served(run, "experts", *_SHORT, "--features", "experts")


def caches(run: Run) -> Rows:
    flags = ("--max-num-batched-tokens", 128, "--sweep", 1, 2, 3, "--features", "fp8_cache", "int4_cache")
    rows = _served(run, "caches", *_LONG, *flags)
    shutil.copyfile(run.folder / f"caches-{run.num_runs - 1}" / "throughput.svg", CLONE / "docs" / "throughput.svg")
    return rows


def short_requests(run: Run) -> Rows:
    return _served(run, "short_requests", *_SHORT, "--features", "fp8_cache")


def llama_cpp(run: Run) -> Rows:
    file = run.folder / "llama_cpp.json"
    run.script(file.stem, "cpu_benchmark", "--llama-cpp", "--runs", run.num_runs, "--save", file)
    runs = json.loads(file.read_bytes())
    rows = [["Tokens a second", "snug", "llama.cpp", "Ratio", "The runs", "Target"]]
    for figure, (title, target) in _LLAMA_CPP_TARGETS.items():
        rows.append([title, *_middle([(turn["snug"][figure], turn["peer"][figure]) for turn in runs], target)])
    return rows


def llama_cpp_kl(run: Run) -> Rows:
    reference = run.folder / "reference.safetensors"
    ours = run.evaluation("snug_kl", "both", "--facts", 0, "--tool-calls", 0, "--reference", reference)["both"]
    theirs = run.json_of("llama_cpp_kl", "llama_cpp_kl", reference)
    rows = [["", "KL, with its 95% interval", "Top-1 agreement"]]
    for name, result in {"snug": ours, "llama.cpp": theirs}.items():
        rows.append([name, with_interval(result["kl"], ".4f"), f"{result['top1_agreement']['value']:.1%}"])
    return rows


def _time_and_share(figures: dict[str, float], kind: str, target: float = 0) -> str:
    share = figures[f"{kind}, share of memory"]
    return f"{figures[f'{kind}, ms']:,.1f} ({judged(f'{share:.0%}', share >= target)})"


def step(run: Run) -> Rows:
    kinds = ["Experts", "Dense layers", "Attention", "Small kernels", "Python and torch"]
    rows = [["Requests by context", "Step", "MB read", "Memory, GB/s", *kinds]]
    for shape, figures in run.json_of("step", "cpu_profile").items():
        totals = [f"{figures['step, ms']:,.1f}", f"{figures['read, MB']:,.0f}", f"{figures['memory, GB/s']:.0f}"]
        products = [_time_and_share(figures, kind) for kind in ("experts", "dense")]
        attention = _time_and_share(figures, "attention", _ATTENTION_TARGET if shape == _LONG_CONTEXT else 0)
        others = [f"{figures[f'{kind}, ms']:.1f}" for kind in ("small kernels", "the rest")]
        rows.append([shape.replace("x", " by "), *totals, *products, attention, *others])
    return rows


def int4_decode(run: Run) -> Rows:
    rows = [["", "Cache", "Requests", "Tokens a second", "4 bits over it", "Target"]]
    names = {"snug_int4": "4 bits", "fp8": "FP8", "llama.cpp, q4_0": "llama.cpp's `q4_0`"}
    for load, engines in run.json_of("int4_decode", "int4_cache", "speed", "--llama-cpp").items():
        for engine, name in names.items():
            if figures := engines.get(engine):
                ratio = figures.get("snug_int4 over it")
                cell = judged(with_error(ratio, ".2f"), ratio["mean"] >= 1) if ratio else ""
                target = "1" if engine == "fp8" else ""
                rows.append([load.capitalize(), name, figures["requests"], figures["tokens a second"], cell, target])
    return rows


def gpu_builds(run: Run) -> Rows:
    rows = [["GPU", "Kernel", "Registers", "Bytes in a pass", "Instructions in a pass", "Share of the issue slots"]]
    for gpu, kernels in run.json_of("gpu_builds", "gpu_builds").items():
        for kernel, figures in kernels.items():
            counts = [f"{figures[name]:,}" for name in ("registers", "bytes in a pass", "instructions in a pass")]
            rows.append([gpu, kernel, *counts, f"{figures['share of the issue slots']:.0%}"])
    return rows
