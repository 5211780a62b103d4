"""Checks and tunes snug's kernels on this GPU at a model's shapes, and has "auto" take those that beat vLLM's."""

import argparse
from pathlib import Path
from typing import Any

from engine_ext.cli.engines import revision_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "snug tune MODEL [--minutes M] [--layers N] [--report FILE] [--json] [arguments of vllm serve]"
    parser.add_argument("--minutes", type=float, default=8, help="search no longer than fits in these (default: 8)")
    parser.add_argument("--layers", type=int, default=6, help="how many of the first layers to time (default: 6)")
    parser.add_argument("--report", type=Path, help="where to write it (default: beside the tables)")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    if not arguments.minutes > 0 or arguments.layers < 1:
        raise ValueError("--minutes and --layers must be above 0.")
    from engine_ext.cli.tune.session import tune

    flags = arguments.engine_flags + revision_flags(arguments)
    return tune(arguments.model, flags, arguments.layers, arguments.minutes, arguments.report)


def _describe(shape: dict[str, Any]) -> str:
    if not shape["passed"]:
        return "snug's kernel FAILED its check, and auto will not take it"
    if shape["rival"] is None:
        return "tuned; snug's is the only kernel"
    if shape["step_ratio"] is None:
        return f"tuned, but no engine ran on it; auto keeps {shape['rival']}"
    choice = "takes snug's" if shape["won"] else "keeps that"
    return f"a step of decode takes {shape['step_ratio']:.1%} of the time on {shape['rival']}; auto {choice}"


def render(result: dict[str, Any]) -> str:
    lines = [f"On {result['gpu']}, in {result['seconds']:.0f} s:"]
    lines += [f"  {name}: {_describe(shape)}" for name, shape in result["shapes"].items()]
    lines += [f"  not tuned: {reason}" for reason in result["untuned"]]
    lines += [f"  FAILED: {name}" for name in result["failures"]]
    lines.append(f"Engines that start from now on read the tables in {result['folder']}.")
    lines.append(f"The report is {result['report']}. It holds none of your arguments; please send it to us.")
    return "\n".join(lines)
