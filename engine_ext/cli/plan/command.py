"""What fits on a GPU, without and with snug, from config.json alone."""

import argparse
import json
import math
import shlex
from typing import Any

from engine_ext.cli.configs import Config, read_config
from engine_ext.cli.plan.architectures import Model, describe, text_config
from engine_ext.cli.plan.sizes import Weights, quantization_of
from quant_methods.formats import DS_MLA_ROW_BYTES, source_of
from quant_methods.options import CHOICES, NAME, Options

_GIB = 1 << 30
_GPUS = {"h100": 79.6, "h200": 140.4}  # GiB, as the driver reports them.
_RANKS = (1, 2, 4, 8, 16, 32, 64)
_GUARD_BYTES = 5  # For each cached token.
_SPARSE_FORMATS = (
    "Sparse MLA gets fp8_ds_mla, with a 16-bit rotary part, on Hopper, and fp8_e4m3 on Blackwell. "
    "The command is sized for fp8_ds_mla."
)
_NEEDS_FP8 = "The GPU has FP8. On an A100, MLA keeps a 16-bit cache, which holds half of these tokens."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", required=True, help=f"{', '.join(_GPUS)}, or its memory in GiB")
    parser.add_argument("--tp", type=int, default=1, help="tensor parallel size (default: 1)")
    parser.add_argument("--group-size", type=int, choices=CHOICES["group_size"], help="of INT4 experts (default: 32)")
    parser.add_argument("--context", type=int, help="tokens in a request (default: the model's, up to 32,768)")
    parser.add_argument("--language-model-only", action="store_true", help="leave out a vision tower")
    parser.add_argument("--utilization", type=float, default=0.92, help="share of the memory to use (default: 0.92)")
    parser.add_argument("--reserve", type=float, default=6, help="GiB for activations and graphs (default: 6)")


def _usable_bytes(arguments: argparse.Namespace) -> int:
    try:
        memory = _GPUS.get(arguments.gpu.lower()) or float(arguments.gpu)
    except ValueError:
        memory = 0
    limits = {
        f"--gpu must be {', '.join(_GPUS)}, or its memory in GiB": 0 < memory < math.inf,
        "--utilization must be above 0 and at most 1": 0 < arguments.utilization <= 1,
        "--reserve must be 0 or more": 0 <= arguments.reserve < math.inf,
        "--context must be above 0": arguments.context is None or arguments.context > 0,
    }
    for rule, holds in limits.items():
        if not holds:
            raise ValueError(f"{rule}.")
    return int((memory * arguments.utilization - arguments.reserve) * _GIB)


def _token_bytes(model: Model, ranks: int) -> dict[str, int]:
    """On a rank, for each cache type."""
    values = model.layers * model.row * max(model.kv_heads // ranks, 1)
    sizes = {"16-bit": 2 * values, "fp8_e4m3": values}
    if model.index_bytes:
        sizes["fp8_ds_mla"] = model.layers * DS_MLA_ROW_BYTES
    return {name: size + model.index_bytes for name, size in sizes.items()}


def _weights(arguments: argparse.Namespace, whole: Config) -> tuple[Weights, dict[int, list[int]]]:
    """With snug's experts; and each valid tensor parallel size, with its group sizes."""
    model = describe(whole, not arguments.language_model_only)
    quantization = quantization_of(text_config(whole), model)
    source = source_of(quantization)
    has_experts = any(matrix.role == "expert" for matrix in model.matrices)
    groups = [source.group_size] if source.group_size else list(CHOICES["group_size"])
    if arguments.group_size and not (has_experts and arguments.group_size in groups):
        held = f"is INT4 already, in groups of {source.group_size}" if has_experts else "has no routed experts"
        raise ValueError(f"The checkpoint {held}; remove --group-size.")
    fitting = {n: [size for size in groups if Weights(model, quantization, size).divides(n)] for n in _RANKS}
    valid = {ranks: sizes if has_experts else [] for ranks, sizes in fitting.items() if sizes}
    weights = Weights(model, quantization, arguments.group_size or source.group_size or Options().group_size)
    if arguments.tp < 1 or not weights.divides(arguments.tp):
        choices = _choices(valid) or "none is, so keep the experts as they are"
        raise ValueError(
            f"This model does not divide at --tp {arguments.tp} in groups of {weights.group_size}. Valid: {choices}."
        )
    return weights, valid


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    usable, config, ranks = _usable_bytes(arguments), read_config(arguments.model, arguments.revision), arguments.tp
    weights, valid = _weights(arguments, config)
    model, token_bytes = weights.model, _token_bytes(weights.model, ranks)
    context = arguments.context or min(model.context, 32768)
    if context > model.context:
        raise ValueError(f"--context is beyond the model's {model.context:,} tokens; lower it.")

    def pool(weights: Weights, cache: str, guard_bytes: float) -> dict[str, Any]:
        held = weights.on_a_rank(ranks)
        tokens = max(int((usable - held) / (token_bytes[cache] + guard_bytes)), 0)
        sizes = {"model_bytes": weights.in_all(), "weight_bytes_per_gpu": held, "cache": cache}
        return sizes | {"cache_bytes_per_token": token_bytes[cache], "tokens": tokens, "requests": tokens // context}

    # Stock vLLM takes FP8 by itself where a GQA checkpoint brings scales for it.
    stock_cache = "fp8_e4m3" if model.kv_heads and (weights.quantization or {}).get("kv_cache_scheme") else "16-bit"
    pools = {
        "stock": pool(weights._replace(group_size=None), stock_cache, 0),
        NAME: pool(weights, "fp8_e4m3", _GUARD_BYTES),
    }
    if model.index_bytes:
        pools["snug_ds_mla"] = pool(weights, "fp8_ds_mla", _GUARD_BYTES)
    # Hopper's default for sparse MLA. It is the larger format, so a limit that suits it suits any GPU.
    default = pools.get("snug_ds_mla", pools[NAME])
    warnings = [_warning("stock", pools["stock"], model.context), _warning(NAME, default, model.context)]
    return {
        "model": arguments.model,
        "gpu": arguments.gpu,
        "tensor_parallel_size": ranks,
        "context": context,
        "model_context": model.context,
        "pools": pools,
        "group_sizes_by_tensor_parallel_size": valid,
        "assumptions": [
            f"Each GPU uses {arguments.utilization:.0%} of its memory, of which {arguments.reserve:g} GiB goes to "
            "activations, CUDA graphs and communication. That is an allowance, not a measurement.",
            "Weights that are not quantized take 16 bits. Every request has its full length, and shares no prefix.",
            *(["The MTP layer counts in the model's size, but is not loaded."] if model.drafter else []),
            *([_SPARSE_FORMATS] if model.index_bytes else []),
            *([_NEEDS_FP8] if not model.kv_heads and arguments.gpu.lower() not in _GPUS else []),
        ],
        "warnings": [warning for warning in warnings if warning],
        "command": _command(arguments, default["tokens"], model.context, "auto_map" in config),
    }


def _warning(name: str, pool: dict[str, Any], context: int) -> str | None:
    setting = "With snug" if name == NAME else "Without snug"
    if not pool["tokens"]:
        return f"{setting}, the weights leave no room for a cache; raise --tp, or use a larger GPU."
    if pool["tokens"] < context:
        return (
            f"{setting}, the pool holds {pool['tokens']:,} tokens, less than the model's context of {context:,}. "
            "Give every pool that shares its requests the same --max-model-len, at or below that."
        )
    return None


def _command(arguments: argparse.Namespace, tokens: int, context: int, has_code: bool) -> str | None:
    words = ["vllm", "serve", arguments.model, "--quantization", NAME]
    words += ["--revision", arguments.revision] if arguments.revision else []
    words += ["--tensor-parallel-size", str(arguments.tp)] if arguments.tp > 1 else []
    words += ["--trust-remote-code"] if has_code else []
    words += ["--language-model-only"] if arguments.language_model_only else []
    words += ["--gpu-memory-utilization", f"{arguments.utilization:g}"]
    words += ["--max-model-len", str(tokens // 1024 * 1024 or tokens)] if tokens < context else []
    if arguments.group_size:
        words += ["--additional-config", json.dumps({NAME: {"group_size": arguments.group_size}})]
    return shlex.join(words) if tokens else None


def _choices(valid: dict[int, list[int]]) -> str:
    return "; ".join(
        f"--tp {ranks}" + (f" (groups of {', '.join(map(str, sizes))})" if sizes else "")
        for ranks, sizes in valid.items()
    )


def render(plan: dict[str, Any]) -> str:
    pools = plan["pools"].values()
    rows = {
        "": ["without snug", "with snug", "with snug"][: len(pools)],
        "Cache type": [pool["cache"] for pool in pools],
        "Whole model, GiB": [f"{pool['model_bytes'] / _GIB:,.1f}" for pool in pools],
        "Weights per GPU, GiB": [f"{pool['weight_bytes_per_gpu'] / _GIB:,.1f}" for pool in pools],
        "Cache bytes a token, per GPU": [f"{pool['cache_bytes_per_token']:,}" for pool in pools],
        "Tokens": [f"{pool['tokens']:,}" for pool in pools],
        f"Requests of {plan['context']:,} tokens": [f"{pool['requests']:,}" for pool in pools],
    }
    lines = [f"{plan['model']} at --gpu {plan['gpu']} --tp {plan['tensor_parallel_size']}", ""]
    lines += [f"{name:32}" + "".join(f"{cell:>14}" for cell in cells) for name, cells in rows.items()]
    lines += ["", f"Valid: {_choices(plan['group_sizes_by_tensor_parallel_size'])}", "", *plan["assumptions"]]
    lines += [f"WARNING: {warning}" for warning in plan["warnings"]]
    return "\n".join([*lines, *(["", plan["command"]] if plan["command"] else [])])
