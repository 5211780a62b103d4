"""Measures what the FP8 cache and the INT4 experts cost in accuracy, in real engines, one after the other."""

import argparse
import itertools
from pathlib import Path
from typing import Any, NamedTuple

from engine_ext.cli.configs import Config, read_config
from engine_ext.cli.engines import in_own_process, revision_flags
from engine_ext.cli.sampling import add_sampling, sampling_of
from quant_methods.formats import source_of
from quant_methods.offline.calibration.data import Sampling, read_pieces
from quant_methods.options import NAME

_TOKENS, _FEWEST_SAMPLES = 8192, 4


class _Setting(NamedTuple):
    model: str
    experts: bool
    cache: str | None  # None is 16 bits. For FP8, the option "calibration".


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Other arguments are those of vllm serve, such as --tensor-parallel-size."
    parser.allow_abbrev = False
    add_sampling(parser, _TOKENS)
    parser.add_argument("--compressed", help="also measure this output of snug compress, and its calibration")
    parser.add_argument("--calibration", type=Path, help="also measure this output of snug calibrate")


def _settings(
    model: str, revision: str | None, compressed: str | None, calibration: Path | None
) -> dict[str, _Setting]:
    """Every file is checked here, before the first engine."""
    from quant_methods.offline.calibration.file import IN_CHECKPOINT, read_calibration
    from quant_methods.offline.checkpoint.completeness import require_whole
    from quant_methods.offline.checkpoint.shards import Shards
    from quant_methods.offline.checkpoint.weights import Weights

    config = read_config(model, revision)
    weights = Weights(Shards(model, revision), config)
    require_whole(weights)
    if NAME in weights.config:
        raise ValueError(f"{model} is compressed already; give its source, and --compressed {model}.")
    source, origins = weights.identity(), {}
    if compressed:
        output = Weights(Shards(compressed), read_config(compressed))
        require_whole(output)
        origins[compressed] = output.identity() if NAME in output.config else None
        if not calibration and (own := output.shards.folder / IN_CHECKPOINT).exists():
            calibration = own
    if calibration:
        origins[str(calibration)] = read_calibration(calibration).weights
    for name, origin in origins.items():
        if origin is None or not origin.matches(source):
            raise ValueError(f"snug did not make {name} from {model}; give the checkpoint that it came from.")
    settings = {"reference": _Setting(model, False, None), "cache": _Setting(model, False, "off")}
    has_experts = weights.experts or any(".experts." in name for name in weights.shards.tensors)
    if rounds := has_experts and source_of(weights.quantization).kind != "int4":
        settings |= {"experts": _Setting(model, True, None), "both": _Setting(model, True, "off")}
    if calibration:
        settings["calibrated_cache"] = _Setting(model, False, str(calibration))
    if compressed:
        settings["calibrated_experts"] = _Setting(compressed, True, None)
    if rounds and (compressed or calibration):
        settings["calibrated_both"] = _Setting(compressed or model, True, str(calibration or "off"))
    return settings


def _samples(model: str, revision: str | None, sampling: Sampling) -> list[list[int]]:
    pieces = [piece for piece in read_pieces(model, sampling, revision) if len(piece) > 1]
    starts = itertools.accumulate(map(len, pieces), initial=0)
    samples = [piece for piece, start in zip(pieces, starts, strict=False) if start < sampling.tokens]
    if len(samples) < _FEWEST_SAMPLES:
        raise ValueError(
            f"An interval needs {_FEWEST_SAMPLES} samples or more, and there are {len(samples)}; "
            "give more data, raise --tokens, or lower --sample-length."
        )
    return samples


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from engine_ext.cli.eval.measures import compare, interval

    model, flags = arguments.model, arguments.engine_flags + ["--trust-remote-code"] * arguments.trust_remote_code
    settings = _settings(model, arguments.revision, arguments.compressed, arguments.calibration)
    samples, measures, reference = _samples(model, arguments.revision, sampling_of(arguments)), {}, None
    compressed = read_config(arguments.compressed) if arguments.compressed else Config()
    group = source_of(compressed.get("quantization_config")).group_size
    skipped: dict[str, str] = {}
    for count, (name, setting) in enumerate(settings.items(), 1):
        if reason := skipped.get(name.removeprefix("calibrated_")):
            skipped[name] = reason
            continue
        label = f"{count}/{len(settings)} {name}"
        own = flags + revision_flags(arguments) if setting.model == model else flags  # --compressed has no revision.
        found = in_own_process("engine_ext.cli.eval.session:predict", label, own, samples, group, *setting)
        if isinstance(found, str):
            skipped[name] = found
            continue
        measures[name] = compare(reference := reference or found, found)
        if (plain := measures[name.removeprefix("calibrated_")]) is not measures[name]:
            measures[name]["kl_ratio"] = measures[name]["kl"] / plain["kl"]
    results = {name: {key: interval(means) for key, means in row.items()} for name, row in measures.items()}
    tokens = sum(len(sample) - 1 for sample in samples)
    return {"model": model, "samples": len(samples), "tokens": tokens, "results": results, "skipped": skipped}


def _cell(found: dict[str, float] | None, form: str) -> str:
    return f"{found['value']:{form}} ({found['low']:{form}} to {found['high']:{form}})" if found else ""


def render(evaluation: dict[str, Any]) -> str:
    columns = {"kl": ".4f", "top1_agreement": ".1%", "perplexity": ".2f", "perplexity_ratio": ".3f", "kl_ratio": ".2f"}
    rows = [["", "KL", "Top-1 agreement", "Perplexity", "Against the reference", "KL against uncalibrated"]]
    for name, row in evaluation["results"].items():
        shown = {"perplexity": row["perplexity"]} if name == "reference" else row
        rows.append([name.replace("_", " "), *(_cell(shown.get(key), form) for key, form in columns.items())])
    kept = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in kept]
    return "\n".join(
        [
            *("  ".join(row).rstrip() for row in zip(*padded, strict=True)),
            *(f"{name.replace('_', ' ')}: skipped, as {reason}." for name, reason in evaluation["skipped"].items()),
            "",
            f"{evaluation['tokens']:,} tokens in {evaluation['samples']} samples, with 95% intervals. The reference is "
            f"{evaluation['model']} with its own weights and a 16-bit cache.",
        ]
    )
