"""What fits on a GPU, without and with snug, from config.json alone."""

import argparse
import contextlib
import json
import math
import shlex
from typing import Any

from engine_ext.cli.configs import Config, read_config
from engine_ext.cli.plan.architectures import Model, describe, text_config
from engine_ext.cli.plan.capacity import Capacity, Deployment, capacities
from engine_ext.cli.plan.sizes import WeightSizes, checked_quantization
from quant_methods.formats import source_of
from quant_methods.kept_layer import describe_kept
from quant_methods.options import CHOICES, NAME, Options

_GIB = 1 << 30
_GPU_MEMORY_GIB = {"h100": 79.6, "h200": 140.4}  # These are as the driver reports them.
_GPU_CHOICES = f"{', '.join(_GPU_MEMORY_GIB)}, or its memory in GiB"
_TENSOR_PARALLEL_SIZES = (1, 2, 4, 8, 16, 32, 64)
_MAX_DEFAULT_CONTEXT = 32_768

# Each valid tensor parallel size, with the group sizes that suit it. A model without experts has no group sizes.
_ValidSizes = dict[int, list[int]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", required=True, help=_GPU_CHOICES)
    parser.add_argument("--tp", type=int, default=1, help="tensor parallel size (default: 1)")
    parser.add_argument("--group-size", type=int, choices=CHOICES["group_size"], help="of INT4 experts (default: 32)")
    parser.add_argument("--context", type=int, help="tokens in a request (default: the model's, up to 32,768)")
    parser.add_argument("--language-model-only", action="store_true", help="leave out a vision tower")
    parser.add_argument("--utilization", type=float, default=0.92, help="share of the memory to use (default: 0.92)")
    parser.add_argument("--reserve", type=float, default=6, help="GiB for activations and graphs (default: 6)")


def _gpu_memory_gib(gpu: str) -> float:
    if gpu.lower() in _GPU_MEMORY_GIB:
        return _GPU_MEMORY_GIB[gpu.lower()]
    with contextlib.suppress(ValueError):
        if 0 < float(gpu) < math.inf:
            return float(gpu)
    raise ValueError(f"--gpu must be {_GPU_CHOICES}.")


def _usable_bytes(arguments: argparse.Namespace) -> int:
    """What each GPU has for the weights and the cache."""
    memory_gib = _gpu_memory_gib(arguments.gpu)
    if not 0 < arguments.utilization <= 1:
        raise ValueError("--utilization must be above 0 and at most 1.")
    if not 0 <= arguments.reserve < math.inf:
        raise ValueError("--reserve must be 0 or more.")
    return int((memory_gib * arguments.utilization - arguments.reserve) * _GIB)


def _weights_with_snug(arguments: argparse.Namespace, config: Config) -> WeightSizes:
    model = describe(config, with_vision=not arguments.language_model_only)
    quantization = checked_quantization(text_config(config), model)
    stored_group_size = source_of(quantization).group_size
    if arguments.group_size:
        if not model.has_experts:
            raise ValueError("The checkpoint has no routed experts; remove --group-size.")
        if stored_group_size not in (None, arguments.group_size):
            raise ValueError(f"The checkpoint is INT4 already, in groups of {stored_group_size}; remove --group-size.")
    return WeightSizes(model, quantization, arguments.group_size or stored_group_size or Options().group_size)


def _valid_sizes(weights: WeightSizes) -> _ValidSizes:
    stored_group_size = source_of(weights.quantization).group_size
    candidates = [stored_group_size] if stored_group_size else CHOICES["group_size"]
    valid_sizes = {}
    for num_ranks in _TENSOR_PARALLEL_SIZES:
        group_sizes = [size for size in candidates if weights._replace(group_size=size).divides(num_ranks)]
        if group_sizes:
            valid_sizes[num_ranks] = group_sizes if weights.model.has_experts else []
    return valid_sizes


def _list_valid_sizes(valid_sizes: _ValidSizes) -> str:
    choices = []
    for num_ranks, group_sizes in valid_sizes.items():
        choice = f"--tp {num_ranks}"
        if group_sizes:
            choice += f" (groups of {', '.join(map(str, group_sizes))})"
        choices.append(choice)
    return "; ".join(choices)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    usable_bytes = _usable_bytes(arguments)
    if arguments.context is not None and arguments.context <= 0:
        raise ValueError("--context must be above 0.")
    config = read_config(arguments.model, arguments.revision)
    weights = _weights_with_snug(arguments, config)
    model = weights.model

    valid_sizes = _valid_sizes(weights)
    if arguments.tp < 1 or not weights.divides(arguments.tp):
        choices = _list_valid_sizes(valid_sizes) or "none is, so keep the experts as they are"
        raise ValueError(
            f"This model does not divide at --tp {arguments.tp} in groups of {weights.group_size}. Valid: {choices}."
        )
    request_tokens = arguments.context or min(model.context, _MAX_DEFAULT_CONTEXT)
    if request_tokens > model.context:
        raise ValueError(f"--context is beyond the model's {model.context:,} tokens; lower it.")

    columns = capacities(Deployment(arguments.tp, usable_bytes, request_tokens), weights)
    # fp8_ds_mla is Hopper's default for sparse MLA. It is the larger format, so a limit that suits it suits any GPU.
    with_snug = columns["snug_ds_mla"] if model.is_sparse else columns["snug"]
    return {
        "model": arguments.model,
        "gpu": arguments.gpu,
        "tensor_parallel_size": arguments.tp,
        "context": request_tokens,
        "model_context": model.context,
        # This public key has the table's columns. They have nothing to do with prefill and decode pools.
        "pools": {name: capacity._asdict() for name, capacity in columns.items()},
        "group_sizes_by_tensor_parallel_size": valid_sizes,
        "kept_layers": weights.kept_layers(),
        "assumptions": _assumptions(arguments, model),
        "warnings": _warnings({"Without snug": columns["stock"], "With snug": with_snug}, model.context),
        "command": _serve_command(arguments, config, with_snug.tokens, model.context),
    }


def _assumptions(arguments: argparse.Namespace, model: Model) -> list[str]:
    assumptions = [
        f"Each GPU uses {arguments.utilization:.0%} of its memory, of which {arguments.reserve:g} GiB goes to "
        "activations, CUDA graphs and communication. That is an allowance, not a measurement.",
        "Weights that are not quantized take 16 bits. Every request has its full length, and shares no prefix.",
    ]
    if model.drafter_matrices:
        assumptions.append("The MTP layer counts in the model's size, but is not loaded.")
    if model.is_sparse:
        assumptions.append(
            "Sparse MLA gets fp8_ds_mla, with a 16-bit rotary part, on Hopper, and fp8_e4m3 on Blackwell. "
            "The command is sized for fp8_ds_mla."
        )
    if model.is_mla and arguments.gpu.lower() not in _GPU_MEMORY_GIB:
        assumptions.append("The GPU has FP8. On an A100, MLA keeps a 16-bit cache, which holds half of these tokens.")
    return assumptions


def _warnings(capacity_by_label: dict[str, Capacity], model_context: int) -> list[str]:
    warnings = []
    for label, capacity in capacity_by_label.items():
        if capacity.tokens == 0:
            warnings.append(f"{label}, the weights leave no room for a cache; raise --tp, or use a larger GPU.")
        elif capacity.tokens < model_context:
            warnings.append(
                f"{label}, the cache holds {capacity.tokens:,} tokens, less than the model's context of "
                f"{model_context:,}. Set --max-model-len at or below that, and give the same to every prefill or "
                "decode pool that shares the requests."
            )
    return warnings


def _serve_command(arguments: argparse.Namespace, config: Config, cache_tokens: int, model_context: int) -> str | None:
    """The `vllm serve` line for this plan. There is none if the model does not fit."""
    if cache_tokens == 0:
        return None
    words = ["vllm", "serve", arguments.model, "--quantization", NAME]
    if arguments.revision:
        words += ["--revision", arguments.revision]
    if arguments.tp > 1:
        words += ["--tensor-parallel-size", str(arguments.tp)]
    if "auto_map" in config:  # The checkpoint has code of its own.
        words.append("--trust-remote-code")
    if arguments.language_model_only:
        words.append("--language-model-only")
    words += ["--gpu-memory-utilization", f"{arguments.utilization:g}"]
    if cache_tokens < model_context:
        rounded_down = cache_tokens // 1024 * 1024
        words += ["--max-model-len", str(rounded_down or cache_tokens)]
    if arguments.group_size:
        words += ["--additional-config", json.dumps({NAME: {"group_size": arguments.group_size}})]
    return shlex.join(words)


def _table(plan: dict[str, Any]) -> list[str]:
    columns = [Capacity(**fields) for fields in plan["pools"].values()]
    rows = {
        "": ["without snug" if name == "stock" else "with snug" for name in plan["pools"]],
        "Cache type": [column.cache for column in columns],
        "Whole model, GiB": [f"{column.model_bytes / _GIB:,.1f}" for column in columns],
        "Weights per GPU, GiB": [f"{column.weight_bytes_per_gpu / _GIB:,.1f}" for column in columns],
        "Cache bytes a token, per GPU": [f"{column.cache_bytes_per_token:,}" for column in columns],
        "Tokens": [f"{column.tokens:,}" for column in columns],
        f"Requests of {plan['context']:,} tokens": [f"{column.requests:,}" for column in columns],
    }
    lines = []
    for heading, cells in rows.items():
        lines.append(heading.ljust(32) + "".join(cell.rjust(14) for cell in cells))
    return lines


def render(plan: dict[str, Any]) -> str:
    lines = [
        f"{plan['model']} at --gpu {plan['gpu']} --tp {plan['tensor_parallel_size']}",
        "",
        *_table(plan),
        "",
        f"Valid: {_list_valid_sizes(plan['group_sizes_by_tensor_parallel_size'])}",
        "",
    ]
    if plan["kept_layers"]:
        lines.append(f"With snug, the experts are INT4, and {describe_kept(plan['kept_layers'])}.")
    lines += plan["assumptions"]
    lines += [f"WARNING: {warning}" for warning in plan["warnings"]]
    if plan["command"]:
        lines += ["", plan["command"]]
    return "\n".join(lines)
