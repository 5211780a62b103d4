"""What fits on a GPU, without and with snug, from config.json alone. It also takes the flags of `vllm serve`."""

import argparse
import contextlib
import json
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine_ext.cli.configs import Config, read_config
from engine_ext.cli.engines import in_own_process
from engine_ext.cli.plan import gpus
from engine_ext.cli.plan.text import render
from quant_methods.formats import source_of
from quant_methods.options import CHOICES

__all__ = ["add_arguments", "render", "run"]

# vLLM builds every layer, and keeps tables by expert. These limits apply to any count whose key has the word.
_MAX_COUNTS = {"layers": 1024, "experts": 65_536}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", required=True, help=gpus.CHOICES)
    parser.add_argument("--memory", type=float, help="GiB of each GPU (default: that GPU's)")
    parser.add_argument("--tp", type=int, help="tensor parallel size (default: 1)")
    parser.add_argument("--group-size", type=int, choices=CHOICES["group_size"], help="of INT4 experts (default: 32)")
    parser.add_argument("--context", type=int, help="tokens in a request (default: the model's, up to 32,768)")
    parser.add_argument("--utilization", type=float, help="share of the memory to use (default: 0.92)")
    parser.add_argument("--reserve", type=float, default=6, help="GiB for activations and graphs (default: 6)")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    gpu = gpus.gpu_named(arguments.gpu, arguments.memory)
    _check_numbers(arguments)
    config = read_config(arguments.model, arguments.revision)
    _check_config(config, arguments.group_size)
    with _as_vllm_reads_it(arguments.model, config) as model:
        try:
            return in_own_process(f"{__name__}:_plan_as_a_worker", gpu, arguments, model, "auto_map" in config)
        except ValueError as error:
            raise ValueError(str(error).replace(model, arguments.model)) from None


def _plan_as_a_worker(gpu: gpus.Gpu, *others: Any) -> dict[str, Any]:
    from engine_ext.cli.plan.stand_in import become

    become(gpu)
    from engine_ext.cli.plan.report import make_plan

    return make_plan(gpu, *others)


def _check_numbers(arguments: argparse.Namespace) -> None:
    if arguments.utilization is not None and not 0 < arguments.utilization <= 1:
        raise ValueError("--utilization must be above 0 and at most 1.")
    if not 0 <= arguments.reserve < math.inf:
        raise ValueError("--reserve must be 0 or more.")
    if arguments.context is not None and arguments.context <= 0:
        raise ValueError("--context must be above 0.")


def _check_config(config: Config, group_size: int | None) -> None:
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        for key, value in part.items():
            for word, limit in _MAX_COUNTS.items():
                if word in key and isinstance(value, int) and value > limit:
                    raise ValueError(f'config.json has "{key}": {value}, and the limit is {limit:,}; mend it.')

    for part in (config, config.get("text_config") or {}):
        stored_group_size = source_of(part.get("quantization_config")).group_size
        if group_size and stored_group_size not in (None, group_size):
            raise ValueError(f"The checkpoint is INT4 already, in groups of {stored_group_size}; remove --group-size.")


@contextlib.contextmanager
def _as_vllm_reads_it(model: str, config: Config) -> Iterator[str]:
    """vLLM takes a hub name, or a folder whose config.json is plain UTF-8. It may want the other files too."""
    if not os.path.exists(model):
        yield model
        return
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        for path in Path(model).iterdir() if os.path.isdir(model) else ():
            if path.name != "config.json":
                Path(folder, path.name).symlink_to(path.absolute())
        yield folder
