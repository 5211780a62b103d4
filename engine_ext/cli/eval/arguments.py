"""The arguments of `snug eval`."""

import argparse
import math
from functools import partial
from pathlib import Path

from engine_ext.cli.eval.recall import MAX_FACTS
from engine_ext.cli.eval.settings import ROWS
from engine_ext.cli.eval.tool_calls import MAX_REQUESTS
from engine_ext.cli.sampling import add_sampling_arguments

DEFAULT_TOKENS = 8192
DEFAULT_FACTS = 100
DEFAULT_RECALL_LENGTH = 8192
DEFAULT_TOOL_CALLS = 20
_MAX_RECALL_LENGTH = 1 << 24


def _count(largest: int, text: str) -> int:
    if not text.isdecimal() or int(text) > largest:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to {largest:,}")
    return int(text)


def _threshold(text: str) -> float:
    value = float(text)
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")
    return value


def _rows(text: str) -> list[str]:
    names = [name.strip().replace(" ", "_") for name in text.split(",")]
    for name in names:
        if name not in ROWS:
            raise argparse.ArgumentTypeError(f"there is no row {name!r}; use {', '.join(ROWS)}")
    return names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Other arguments are those of vllm serve, such as --tensor-parallel-size."
    parser.allow_abbrev = False  # Or a flag of vLLM's could be taken for the start of one of these.
    add_sampling_arguments(parser, default_tokens=DEFAULT_TOKENS)
    add = parser.add_argument
    add("--compressed", help="also measure this output of snug compress, and its calibration")
    add("--calibration", type=Path, help="also measure this output of snug calibrate")
    add("--rows", type=_rows, help=f"measure only these, with commas between them: {', '.join(ROWS)}")
    add("--reference", type=Path, help="a file that keeps the inputs and the reference; if it exists, it is used")
    add("--output", type=Path, help="a new file for the results as JSON, which is rewritten as each engine ends")

    # These have no default here, so that a reference can tell whether the user gave them.
    add("--facts", type=partial(_count, MAX_FACTS), help=f"to plant and recall, or 0 (default: {DEFAULT_FACTS})")
    add(
        "--recall-length",
        type=partial(_count, _MAX_RECALL_LENGTH),
        help=f"tokens among which the facts are planted (default: {DEFAULT_RECALL_LENGTH})",
    )
    add(
        "--tool-calls",
        type=partial(_count, MAX_REQUESTS),
        help=f"requests that each call for a tool, or 0 (default: {DEFAULT_TOOL_CALLS})",
    )
    add("--tool-call-parser", help="as for vllm serve; without it, a call must be JSON")

    add("--max-kl", type=_threshold, help="exit with status 3 if a row's KL is above this")
    add("--max-drop", type=_threshold, help="the same, if recall or tool calls fall by more percentage points")
