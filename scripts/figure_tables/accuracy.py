"""What the FP8 cache and the INT4 experts cost in accuracy, and what compression gives and takes."""

import re
import statistics
from typing import Any, NamedTuple

from cpu_benchmark import MODEL
from figure_tables.markdown import Rows, judged, with_interval
from figure_tables.run import Run

_GIB = 1 << 30
_NO_PROBES = ("--facts", 0, "--tool-calls", 0)
_ROWS = "plain_cache,plain_experts,plain_both,cache,experts,both,calibrated_experts,calibrated_both"
_ROWS_WITH_DATA = "plain_cache,plain_experts,plain_both,calibrated_cache,calibrated_experts,calibrated_both"


class _Rounding(NamedTuple):
    part: str
    how: str
    row: str  # Of `snug eval`.
    target: float | None = None  # For its KL over the plain one's.


_ROUNDINGS = (
    _Rounding("The cache", "Plain", "plain_cache"),
    _Rounding("", "The flag", "cache", 0.55),
    _Rounding("", "`compress --data`", "calibrated_cache", 0.5),
    _Rounding("The experts", "Plain", "plain_experts"),
    _Rounding("", "The flag", "experts", 0.7),
    _Rounding("", "`compress`", "calibrated_experts", 0.5),
    _Rounding("", "`compress --data`", "calibrated_experts", 0.4),
    _Rounding("Both", "Plain", "plain_both"),
    _Rounding("", "The flag", "both", 0.65),
    _Rounding("", "`compress`", "calibrated_both"),
    _Rounding("", "`compress --data`", "calibrated_both"),
)


def _compressed(run: Run, has_data: bool = False) -> dict[str, Any]:
    name = "compressed_with_data" if has_data else "compressed"
    data = ["--data", run.text("calibration.jsonl")] if has_data else []
    return run.snug(name, "compress", MODEL, run.folder / name, *data)


def _evaluated(run: Run, has_data: bool = False) -> dict[str, Any]:
    output = _compressed(run, has_data)["output"]
    if has_data:
        return run.evaluation("rounding_with_data", _ROWS_WITH_DATA, "--compressed", output, *_NO_PROBES)
    return run.evaluation("rounding", _ROWS, "--compressed", output)


def rounding(run: Run) -> Rows:
    measures = ["KL, with its 95% interval", "Over plain", "Target", "Top-1 agreement"]
    rows = [["Rounded", "How", *measures, "Perplexity, over the reference's"]]
    for part, how, row, target in _ROUNDINGS:
        result = _evaluated(run, has_data="--data" in how)[row]
        over_plain = ""
        if how != "Plain":
            ratio = round(result["kl_ratio_to_plain"]["value"], 2)
            over_plain = judged(f"{ratio:.2f}", target is None or ratio <= target)
        kl = [with_interval(result["kl"], ".4f"), over_plain, f"{target:.2f}" if target else ""]
        rows.append(
            [part, how, *kl, f"{result['top1_agreement']['value']:.1%}", f"{result['perplexity_ratio']['value']:.3f}"]
        )
    return rows


def recall(run: Run) -> Rows:
    results = _evaluated(run)
    comparison = ["With BF16", "Change, in points"]
    rows = [["", "Facts recalled", *comparison, "Well-formed tool calls", *comparison]]
    for title, name in {"Plain": "plain_both", "The flag": "both", "`compress`": "calibrated_both"}.items():
        row = [title]
        for measure in ("recall", "tool_calls"):
            row += [f"{results[side][measure]['value']:.0%}" for side in (name, "reference")]
            row.append(with_interval(results[name][f"{measure}_change"], "+.0f", 100))
        rows.append(row)
    return rows


def gsm8k(run: Run) -> Rows:
    output = run.script("gsm8k", "gsm8k", run.folder / "gsm8k", run.gsm8k, "--compressed", _compressed(run)["output"])
    rows = [["", "Right", "Change, in points, with its 95% interval"]]
    scores = re.findall(r"(\S+%) +(\S+) (± \S+) points", output)
    for title, (right, change, error) in zip(("BF16", "The flag", "`compress`"), scores, strict=True):
        rows.append([title, right, "" if title == "BF16" else f"{judged(change, float(change) >= -0.8)} {error}"])
    return rows


def compression(run: Run) -> Rows:
    result = _compressed(run)
    errors = result["layer_errors"].values()
    sizes = [f"{result[size] / _GIB:.2f} GiB" for size in ("source_bytes", "output_bytes")]
    return [
        ["Source", "Output", "Change to the hidden state, in the median layer", "In the worst"],
        [*sizes, f"{statistics.median(errors):.1%}", f"{max(errors):.1%}"],
    ]


def other_cases(run: Run) -> Rows:
    long_samples = ("--sample-length", 4096, "--tokens", 16384)
    cache = run.evaluation("long_samples", "cache", *long_samples, *_NO_PROBES, text="txt")["cache"]
    source = run.folder / "fp8_source"
    run.script("fp8_source", "make_fp8_source", source)
    experts = run.evaluation("rounded_twice", "experts", *_NO_PROBES, model=source)["experts"]
    return [
        ["Case", "KL"],
        ["The fitted cache, in samples of 4,096 tokens", with_interval(cache["kl"], ".4f")],
        ["Experts from an FP8 source, and so rounded twice, against that source", with_interval(experts["kl"], ".4f")],
    ]


def key_bias(run: Run) -> Rows:
    output = run.tests("key_bias", "tests/engine/test_fit.py", "-k", "smollm2_with_a_large_bias")
    lists = re.findall(r"KL of .*: \[(.*)\]", output)
    no_bias, fitted_100, plain_600, fitted_600 = (float(number) for found in lists for number in found.split(","))
    return [
        ["Bias", "KL of a plain cache", "KL of a fitted cache"],
        ["None", f"{no_bias:.4f}", ""],
        ["100", "", judged(f"{fitted_100:.4f}", fitted_100 <= no_bias)],
        ["600", f"{plain_600:.4f}", judged(f"{fitted_600:.4f}", fitted_600 <= no_bias)],
    ]


def implementation(run: Run) -> Rows:
    output = run.tests("implementation", "tests/engine/test_accuracy.py", "-k", "granite_agrees")
    unrounded, defaults = re.findall(r"snug (\S+) from float32; transformers in \S+ (\S+)", output)
    return [
        ["", "snug", "transformers in BF16"],
        ['`"experts": "keep"` and a BF16 cache', *unrounded],
        ["Defaults", *defaults],
    ]


def peak_memory(run: Run) -> Rows:
    output = run.tests("peak_memory", "tests/engine/test_compress.py", "-k", "peak_memory")
    (shard, *plain), (_, *with_data) = re.findall(r"shards of (\d+) MiB; peaks of (\d+) and (\d+) MiB", output)
    rows = [[f"Peak memory, with shards of {shard} MiB", "2 layers", "20 layers"]]
    for title, peaks in {"`--plain`": plain, "With 512 tokens of data": with_data}.items():
        rows.append([title, *(f"{int(peak):,} MiB" for peak in peaks)])
    return rows
