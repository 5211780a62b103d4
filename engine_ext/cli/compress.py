"""Writes a compressed-tensors checkpoint whose routed experts are INT4."""

import argparse
import statistics
from pathlib import Path
from typing import Any

from engine_ext.cli.configs import read_config
from engine_ext.cli.load_trial import try_loading
from engine_ext.cli.sampling import add_sampling_arguments, sampling_of
from quant_methods.kept_layer import describe_kept
from quant_methods.offline.calibration.data import CACHE_TOKENS
from quant_methods.options import CHOICES, Options

_DEFAULT_TOKENS = 65_536
_DEFAULT_OWN_TOKENS = 32_768  # The model holds a cache for all that it writes.
_GIB = 1 << 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", type=Path, help="an empty or new folder, or that of a run to resume")
    parser.add_argument(
        "--group-size",
        type=int,
        choices=CHOICES["group_size"],
        default=Options().group_size,
        help="weights that share a scale (default: %(default)s)",
    )
    parser.add_argument(
        "--experts",
        choices=("auto", "int4"),
        default="auto",
        help="auto keeps the one layer whose rounding costs most, and int4 rounds them all (default: %(default)s)",
    )
    parser.add_argument("--plain", action="store_true", help="round as the flag does: quick, but less accurate")
    add_sampling_arguments(parser, _DEFAULT_TOKENS, default_own_tokens=_DEFAULT_OWN_TOKENS)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from quant_methods.offline.compression.job import Recipe, compress

    if arguments.plain and (arguments.data or arguments.tokens or arguments.sample_length):
        raise ValueError(
            "--plain runs no tokens through the model; remove it, or --data, --tokens and --sample-length."
        )
    sampling = None if arguments.plain else sampling_of(arguments)
    recipe = Recipe(arguments.group_size, sampling, may_keep_a_layer=arguments.experts == "auto")
    config = read_config(arguments.model, arguments.revision)
    return compress(arguments.model, config, arguments.output, recipe, arguments.revision, try_loading)


def _describe_rounding(result: dict[str, Any]) -> str:
    tokens = result["tokens"]
    if result["has_data"]:
        return f"The experts saw {tokens:,} tokens of data, and the cache {min(tokens, CACHE_TOKENS):,}."
    if tokens:
        return f"The experts saw {tokens:,} tokens that the model wrote itself."
    if result["plain_because"]:
        return f"The rounding is plain, because {result['plain_because']}."
    return "The rounding is plain."


def render(result: dict[str, Any]) -> str:
    source_gib = result["source_bytes"] / _GIB
    output_gib = result["output_bytes"] / _GIB
    kept = f"; {describe_kept(result['kept_layers'])}" if result["kept_layers"] else ""
    lines = [
        f"Wrote {result['output']}: {output_gib:,.2f} GiB, from {source_gib:,.2f} GiB, "
        f"with INT4 experts in groups of {result['group_size']}{kept}.",
        _describe_rounding(result),
    ]
    errors = result["layer_errors"]
    if errors:
        worst = max(errors, key=errors.get)
        lines.append(
            f"Rounding moves the hidden state by {statistics.median(errors.values()):.1%} in the median layer, "
            f"and by {errors[worst]:.1%} in layer {worst}."
        )
    if result["kept_layers"]:
        lines.append("vLLM loads experts in two formats, but transformers does not. For it, pass --experts int4.")
    return "\n".join(lines)
