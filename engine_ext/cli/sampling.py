"""The arguments of the commands that read text."""

import argparse
from pathlib import Path

from quant_methods.offline.calibration.data import Sampling

_DEFAULT_LENGTH = 512
_MIN_TOKENS = 8


def _token_count(text: str) -> int:
    if not text.isdecimal() or int(text) < _MIN_TOKENS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {_MIN_TOKENS} up")
    return int(text)


def add_sampling_arguments(
    parser: argparse.ArgumentParser, default_tokens: int, default_own_tokens: int | None = None
) -> None:
    """`default_own_tokens` is for a command that has another default without --data."""
    # `sampling_of` applies the defaults, so that a command can tell whether the user gave these arguments.
    parser.set_defaults(default_tokens=default_tokens, default_own_tokens=default_own_tokens or default_tokens)
    parser.add_argument(
        "--data",
        type=Path,
        help='plain text; or JSON, CSV or Parquet with "text" or "messages"; or a file of vllm run-batch',
    )
    without_data = f", or {default_own_tokens} without --data" if default_own_tokens else ""
    parser.add_argument(
        "--tokens", type=_token_count, help=f"how many to use (default: {default_tokens}{without_data})"
    )
    parser.add_argument("--sample-length", type=_token_count, help=f"tokens in one sample (default: {_DEFAULT_LENGTH})")
    parser.add_argument("--trust-remote-code", action="store_true", help="let the checkpoint's own code run")


def sampling_of(arguments: argparse.Namespace) -> Sampling:
    default_tokens = arguments.default_tokens if arguments.data else arguments.default_own_tokens
    tokens = arguments.tokens or default_tokens
    length = arguments.sample_length or _DEFAULT_LENGTH
    return Sampling(arguments.data, tokens, min(length, tokens), arguments.trust_remote_code)
