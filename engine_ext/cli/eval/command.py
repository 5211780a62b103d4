"""Measures what the FP8 cache and the INT4 experts cost in accuracy, in real engines, one after the other."""

import argparse
from typing import Any

from engine_ext.cli.eval.arguments import add_arguments
from engine_ext.cli.eval.table import render

__all__ = ["add_arguments", "render", "run"]


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from engine_ext.cli.eval.evaluation import Evaluation  # It imports vLLM.

    return Evaluation(arguments).run()
