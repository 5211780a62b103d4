"""Writes a compressed-tensors checkpoint whose routed experts are INT4."""

import argparse
from pathlib import Path
from typing import Any

from engine_ext.cli.configs import read_config
from engine_ext.cli.sampling import add_sampling_arguments, sampling_of
from quant_methods.offline.calibration.data import CACHE_TOKENS
from quant_methods.options import CHOICES, Options

_DEFAULT_TOKENS = 65_536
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
    add_sampling_arguments(parser, default_tokens=_DEFAULT_TOKENS, is_data_required=False)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from quant_methods.offline.compression.job import compress

    if not arguments.data and (arguments.tokens or arguments.sample_length):
        raise ValueError("--tokens and --sample-length apply only to --data; add it, or remove them.")
    sampling = sampling_of(arguments) if arguments.data else None
    config = read_config(arguments.model, arguments.revision)
    return compress(arguments.model, config, arguments.output, arguments.group_size, sampling, arguments.revision)


def render(result: dict[str, Any]) -> str:
    source_gib = result["source_bytes"] / _GIB
    output_gib = result["output_bytes"] / _GIB
    lines = [
        f"Wrote {result['output']}: {output_gib:,.2f} GiB, from {source_gib:,.2f} GiB, "
        f"with INT4 experts in groups of {result['group_size']}."
    ]
    tokens = result["tokens"]
    if tokens:
        lines.append(f"The experts saw {tokens:,} tokens of data, and the cache {min(tokens, CACHE_TOKENS):,}.")
    return "\n".join(lines)
