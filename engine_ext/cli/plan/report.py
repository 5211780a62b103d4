"""From the command's arguments to the plan that `--json` prints, with its warnings and its `vllm serve` line."""

import argparse
import json
import math
import shlex
from typing import Any

from vllm.engine.arg_utils import EngineArgs

from engine_ext.cli.engines import revision_flags
from engine_ext.cli.flags import parse_flags
from engine_ext.cli.plan.capacity import Capacity
from engine_ext.cli.plan.gpus import Gpu
from engine_ext.cli.plan.planner import Planner, Refused
from engine_ext.cli.plan.stand_in import MAX_GPUS
from engine_ext.cli.plan.text import list_splits
from quant_methods.options import NAME, read_options

_GIB = 1 << 30
_DEFAULT_UTILIZATION = 0.92
_STOCK_CACHES = {"stock": "auto", "stock_fp8": "fp8"}  # By the key of each one's column.


def make_plan(gpu: Gpu, arguments: argparse.Namespace, model: str, has_own_code: bool) -> dict[str, Any]:
    """`model` is where vLLM finds the configuration."""
    flags = _serve_flags(arguments)
    engine = _engine_arguments(model, flags)
    utilization = arguments.utilization or engine.gpu_memory_utilization or _DEFAULT_UTILIZATION
    usable_bytes = int((gpu.memory_gib * utilization - arguments.reserve) * _GIB)
    try:
        planner = Planner(engine, usable_bytes, arguments.context)
    except Refused as error:
        raise ValueError(f"vLLM cannot build this model for {gpu.name}: {error}.") from None
    if planner.request_tokens > planner.model_context:
        raise ValueError(f"--context is beyond the model's {planner.model_context:,} tokens; lower it.")
    if arguments.group_size and not planner.has_experts:
        raise ValueError("The checkpoint has no routed experts; remove --group-size.")

    with_snug = _column_with_snug(planner, engine)
    columns, warnings = _columns_without_snug(planner)
    if "stock" in columns:
        warnings += _warnings("Without snug", columns["stock"], planner.model_context)
    warnings += _warnings("With snug", with_snug, planner.model_context)
    columns |= planner.snug_columns(with_snug)

    layout = None
    if with_snug.requests == 0:
        layout = planner.smallest_layout(read_options(engine.additional_config).group_size)
        warnings.append(_describe_layout(layout, planner.request_tokens))

    if has_own_code and not engine.trust_remote_code:
        flags.append("--trust-remote-code")
    if arguments.utilization or engine.gpu_memory_utilization is None:
        flags += ["--gpu-memory-utilization", f"{utilization:g}"]
    return {
        "model": arguments.model,
        "gpu": arguments.gpu,
        "tensor_parallel_size": engine.tensor_parallel_size,
        "context": planner.request_tokens,
        "model_context": planner.model_context,
        # This public key has the table's columns. They have nothing to do with prefill and decode pools.
        "pools": {name: capacity._asdict() for name, capacity in columns.items()},
        "group_sizes_by_tensor_parallel_size": planner.splits,
        "kept_layers": planner.kept_layers,
        "smallest_layout": layout,
        "assumptions": _assumptions(
            planner, utilization, arguments.reserve, with_snug, len(columns.keys() - _STOCK_CACHES)
        ),
        "warnings": warnings,
        "command": _serve_command(arguments.model, flags, with_snug.longest_request, planner.model_context),
    }


def _serve_flags(arguments: argparse.Namespace) -> list[str]:
    flags = ["--quantization", NAME, *revision_flags(arguments)]
    if arguments.tp not in (None, 1):
        flags += ["--tensor-parallel-size", str(arguments.tp)]
    if arguments.group_size:
        if any(flag.replace("_", "-").startswith("--additional-config") for flag in arguments.engine_flags):
            raise ValueError('With --additional-config, give "group_size" there, and remove --group-size.')
        flags += ["--additional-config", json.dumps({NAME: {"group_size": arguments.group_size}})]
    return flags + arguments.engine_flags


def _engine_arguments(model: str, flags: list[str]) -> EngineArgs:
    engine = parse_flags("snug plan", model, flags)
    if engine.quantization != NAME:
        raise ValueError("It plans without and with snug; remove --quantization.")
    sizes = [engine.tensor_parallel_size, engine.pipeline_parallel_size, engine.data_parallel_size]
    sizes.append(engine.prefill_context_parallel_size)
    if min(sizes) < 1 or math.prod(sizes) > MAX_GPUS:
        raise ValueError(f"Each parallel size must be at least 1, and together they may take {MAX_GPUS:,} GPUs.")
    engine.skip_tokenizer_init = True
    # How the ranks are started, and on which nodes, does not bear on their memory.
    engine.distributed_executor_backend = None
    engine.data_parallel_backend = "mp"
    engine.nnodes = 1
    return engine


def _column_with_snug(planner: Planner, engine: EngineArgs) -> Capacity:
    try:
        return planner.with_snug()
    except Refused as error:
        raise ValueError(
            f"It cannot be served at --tp {engine.tensor_parallel_size} with these arguments: {error}. "
            f"Valid: {list_splits(planner.splits)}."
        ) from None


def _columns_without_snug(planner: Planner) -> tuple[dict[str, Capacity], list[str]]:
    """With a warning for each that is missing."""
    columns = {}
    warnings = []
    for key, cache_dtype in _STOCK_CACHES.items():
        try:
            columns[key] = planner.without_snug(cache_dtype)
        except Refused as error:
            warnings.append(f"Without snug, vLLM cannot serve it with --kv-cache-dtype {cache_dtype}: {error}.")
    return columns, warnings


def _assumptions(
    planner: Planner, utilization: float, reserve: float, default: Capacity, num_formats: int
) -> list[str]:
    assumptions = [
        f"Each GPU uses {utilization:.0%} of its memory, of which {reserve:g} GiB goes to activations, CUDA graphs and "
        "communication. That is an allowance, not a measurement.",
        "Every request has its full length, and shares no prefix.",
    ]
    if planner.has_mtp:
        assumptions.append("The MTP layer counts in the model's size, but is not loaded without --speculative-config.")
    if num_formats > 1:
        assumptions.append(f"On this GPU, sparse MLA gets {default.cache} by default. The command is sized for that.")
    return assumptions


def _warnings(label: str, capacity: Capacity, model_context: int) -> list[str]:
    if capacity.longest_request == 0:
        return [f"{label}, the weights leave no room for a cache."]
    if capacity.longest_request < model_context:
        return [
            f"{label}, the cache holds a request of {capacity.longest_request:,} tokens, less than the model's context "
            f"of {model_context:,}. Set --max-model-len at or below that, and give the same to every prefill or decode "
            "pool that shares the requests."
        ]
    return []


def _describe_layout(layout: dict[str, int] | None, request_tokens: int) -> str:
    request = f"a request of {request_tokens:,} tokens"
    if layout is None:
        return f"No layout of these GPUs that was tried holds {request}; use a larger GPU, or lower --context."
    flags = f"--tp {layout['tensor_parallel_size']}"
    if layout["pipeline_parallel_size"] > 1:
        flags += f" --pipeline-parallel-size {layout['pipeline_parallel_size']}"
    return f"With snug, the smallest layout that holds {request} is {flags}."


def _serve_command(model: str, flags: list[str], longest_request: int, model_context: int) -> str | None:
    """There is none if the model does not fit."""
    if longest_request == 0:
        return None
    if longest_request < model_context:
        flags = [*flags, "--max-model-len", str(longest_request // 1024 * 1024 or longest_request)]
    return shlex.join(["vllm", "serve", model, *flags])
