"""Measures what the FP8 cache and the INT4 experts cost in accuracy, in real engines, one after the other."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

from engine_ext.cli.configs import read_config
from engine_ext.cli.engines import in_own_process, revision_flags
from engine_ext.cli.eval.settings import CALIBRATED_PREFIX, REFERENCE, Setting, Skipped, checked_settings
from engine_ext.cli.sampling import add_sampling_arguments, sampling_of
from quant_methods.formats import source_of
from quant_methods.offline.calibration.data import Sampling, read_pieces

_DEFAULT_TOKENS = 8192
_MIN_SAMPLES = 4


class _Column(NamedTuple):
    measure: str
    heading: str
    number_format: str


_COLUMNS = [
    _Column("kl", "KL", ".4f"),
    _Column("top1_agreement", "Top-1 agreement", ".1%"),
    _Column("perplexity", "Perplexity", ".2f"),
    _Column("perplexity_ratio", "Against the reference", ".3f"),
    _Column("kl_ratio", "KL against uncalibrated", ".2f"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Other arguments are those of vllm serve, such as --tensor-parallel-size."
    parser.allow_abbrev = False  # Or a flag of vLLM's could be taken for the start of one of these.
    add_sampling_arguments(parser, default_tokens=_DEFAULT_TOKENS)
    parser.add_argument("--compressed", help="also measure this output of snug compress, and its calibration")
    parser.add_argument("--calibration", type=Path, help="also measure this output of snug calibrate")


def _draw_samples(model: str, revision: str | None, sampling: Sampling) -> list[list[int]]:
    samples = []
    num_tokens = 0
    for piece in read_pieces(model, sampling, revision):
        if num_tokens >= sampling.tokens:
            break
        if len(piece) > 1:  # A single token leaves nothing to predict.
            samples.append(piece)
            num_tokens += len(piece)
    if len(samples) < _MIN_SAMPLES:
        raise ValueError(
            f"An interval needs {_MIN_SAMPLES} samples or more, and there are {len(samples)}; "
            "give more data, raise --tokens, or lower --sample-length."
        )
    return samples


def _group_size_of(compressed: str | None) -> int | None:
    if not compressed:
        return None
    return source_of(read_config(compressed).get("quantization_config")).group_size


def _engine_flags(arguments: argparse.Namespace, setting: Setting) -> list[str]:
    flags = list(arguments.engine_flags)
    if arguments.trust_remote_code:
        flags.append("--trust-remote-code")
    if setting.model == arguments.model:  # The revision is not that of --compressed.
        flags += revision_flags(arguments)
    return flags


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from engine_ext.cli.eval.measures import compare, interval

    settings = checked_settings(arguments.model, arguments.revision, arguments.compressed, arguments.calibration)
    samples = _draw_samples(arguments.model, arguments.revision, sampling_of(arguments))
    group_size = _group_size_of(arguments.compressed)

    reference = []
    measures = {}
    skipped: dict[str, str] = {}
    for number, (name, setting) in enumerate(settings.items(), start=1):
        uncalibrated = name.removeprefix(CALIBRATED_PREFIX)
        if uncalibrated in skipped:
            skipped[name] = skipped[uncalibrated]
            continue
        label = f"{number}/{len(settings)} {name}"
        flags = _engine_flags(arguments, setting)
        predictions = in_own_process("engine_ext.cli.eval.session:predict", label, setting, flags, samples, group_size)
        if isinstance(predictions, Skipped):
            skipped[name] = predictions.reason
            continue
        if name == REFERENCE:
            reference = predictions
        measures[name] = compare(reference, predictions)
        if name != uncalibrated:
            measures[name]["kl_ratio"] = measures[name]["kl"] / measures[uncalibrated]["kl"]

    results = {}
    for name, estimates_by_measure in measures.items():
        results[name] = {measure: interval(estimates) for measure, estimates in estimates_by_measure.items()}
    return {
        "model": arguments.model,
        "samples": len(samples),
        "tokens": sum(len(sample) - 1 for sample in samples),
        "results": results,
        "skipped": skipped,
    }


def _cell(name: str, result: dict[str, dict[str, float]], column: _Column) -> str:
    compares_with_itself = name == REFERENCE and column.measure != "perplexity"
    if compares_with_itself or column.measure not in result:
        return ""
    estimate = result[column.measure]
    spec = column.number_format
    return f"{estimate['value']:{spec}} ({estimate['low']:{spec}} to {estimate['high']:{spec}})"


def _table(results: dict[str, Any]) -> list[str]:
    """It has a row for each setting. A column that would be empty is left out."""
    columns = [["", *(name.replace("_", " ") for name in results)]]
    for column in _COLUMNS:
        cells = [_cell(name, result, column) for name, result in results.items()]
        if any(cells):
            columns.append([column.heading, *cells])
    widths = [max(map(len, cells)) for cells in columns]
    lines = []
    for row in zip(*columns, strict=True):
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return lines


def render(evaluation: dict[str, Any]) -> str:
    lines = _table(evaluation["results"])
    for name, reason in evaluation["skipped"].items():
        lines.append(f"{name.replace('_', ' ')}: skipped, as {reason}.")
    lines.append("")
    lines.append(
        f"{evaluation['tokens']:,} tokens in {evaluation['samples']} samples, with 95% intervals. The reference is "
        f"{evaluation['model']} with its own weights and a 16-bit cache."
    )
    return "\n".join(lines)
