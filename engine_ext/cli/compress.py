"""Writes a compressed-tensors checkpoint whose routed experts are INT4."""

import argparse
from pathlib import Path
from typing import Any

from engine_ext.cli.configs import read_config
from engine_ext.cli.sampling import add_sampling, sampling_of
from quant_methods.offline.calibration.data import CACHE_TOKENS
from quant_methods.options import CHOICES, Options

_TOKENS = 65_536


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", type=Path, help="an empty or new folder, or that of a run to resume")
    parser.add_argument(
        "--group-size",
        type=int,
        choices=CHOICES["group_size"],
        default=Options().group_size,
        help="weights that share a scale (default: %(default)s)",
    )
    add_sampling(parser, _TOKENS, required=False)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from quant_methods.offline.compression.job import compress

    if not arguments.data and (arguments.tokens or arguments.sample_length):
        raise ValueError("--tokens and --sample-length apply only to --data; add it, or remove them.")
    model, sampling = arguments.model, sampling_of(arguments) if arguments.data else None
    config = read_config(model, arguments.revision)
    return compress(model, config, arguments.output, arguments.group_size, sampling, arguments.revision)


def render(result: dict[str, Any]) -> str:
    before, after = (f"{result[key] / 2**30:,.2f} GiB" for key in ("source_bytes", "output_bytes"))
    experts = f"INT4 experts in groups of {result['group_size']}"
    tokens = result["tokens"]
    data = (
        f"\nThe experts saw {tokens:,} tokens of data, and the cache {min(tokens, CACHE_TOKENS):,}." if tokens else ""
    )
    return f"Wrote {result['output']}: {after}, from {before}, with {experts}.{data}"
