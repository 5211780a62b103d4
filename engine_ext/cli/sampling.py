"""The arguments of the commands that read text."""

import argparse
from pathlib import Path

from quant_methods.offline.calibration.data import Sampling

_LENGTH = 512


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 8:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 8 up")
    return int(text)


def add_sampling(parser: argparse.ArgumentParser, tokens: int, required: bool = True) -> None:
    parser.set_defaults(default_tokens=tokens)
    parser.add_argument(
        "--data",
        type=Path,
        required=required,
        help='plain text; or JSON, CSV or Parquet with "text" or "messages"; or a file of vllm run-batch',
    )
    parser.add_argument("--tokens", type=_count, help=f"how many to draw from the data (default: {tokens})")
    parser.add_argument("--sample-length", type=_count, help=f"tokens in one sample (default: {_LENGTH})")
    parser.add_argument("--trust-remote-code", action="store_true", help="let the checkpoint's own code run")


def sampling_of(arguments: argparse.Namespace) -> Sampling:
    tokens, length = arguments.tokens or arguments.default_tokens, arguments.sample_length or _LENGTH
    return Sampling(arguments.data, tokens, min(length, tokens), arguments.trust_remote_code)
