"""Runs each engine of a command in a process of its own."""

import argparse
import multiprocessing
import os
import pkgutil
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any


def revision_flags(arguments: argparse.Namespace) -> list[str]:
    """vLLM takes the tokenizer from the same revision."""
    return ["--revision", arguments.revision] if arguments.revision else []


def _call_in_child(function_name: str, *arguments: Any) -> Any:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to stdout, which is for the result.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    function = pkgutil.resolve_name(function_name)
    return function(*arguments)


def in_own_process(function_name: str, *arguments: Any) -> Any:
    """Calls a function in a new process, because only the end of a process is sure to give the device's memory back.

    The function is given as "module:name", so that this process need not import vLLM.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        try:
            return executor.submit(_call_in_child, function_name, *arguments).result()
        except BrokenProcessPool:
            raise ValueError("The engine's process was killed, most often for lack of memory; see its log.") from None
