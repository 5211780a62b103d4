"""What can be compressed, and how compressed-tensors describes and stores the result."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

from quant_methods.formats import source_of
from quant_methods.kept_layer import is_in_layer
from quant_methods.kernels.int4 import CODES_PER_WORD
from quant_methods.offline.checkpoint.architecture import model_type_of
from quant_methods.offline.checkpoint.comparison import has_gates_first
from quant_methods.offline.checkpoint.experts import EXPERT_MODULE
from quant_methods.offline.checkpoint.fp4 import is_fp4
from quant_methods.offline.checkpoint.weights import FP8_SCALE_SUFFIX, Weights
from quant_methods.options import CHOICES

EXPERTS_FILE_PREFIX = "experts-"  # The experts that GPTQ rounds go into a file for each layer, named so.
PlannedTensor = tuple[list[int], str]  # Its shape, and safetensors' name for its dtype.
_MOST_RANKS = 16  # A kept layer must divide among this many tensor parallel ranks.

# Each of vLLM's models loads its experts in its own way, and some drop INT4 ones without a word. A test has loaded the
# output of each of these model types. Any other is tried in vLLM's model first, which takes some seconds.
MODEL_TYPES = (
    "afmoe",
    "axk1",
    "beam",
    "cohere2_moe",
    "deepseek_v2",
    "deepseek_v3",
    "deepseek_v32",
    "dots1",
    "ernie4_5_moe",
    "exaone_moe",
    "flex_olmo",
    "gemma4",
    "gemma4_text",
    "glm4_moe",
    "glm4_moe_lite",
    "glm_moe_dsa",
    "granitemoe",
    "granitemoeshared",
    "hunyuan_v1_moe",
    "hy_v3",
    "kimi_k25",
    "kimi_linear",
    "kolibri1",
    "lfm2_moe",
    "llama4",
    "llama4_text",
    "mellum",
    "minimax_m2",
    "mixtral",
    "olmoe",
    "phimoe",
    "qwen2_moe",
    "qwen3_5_moe",
    "qwen3_5_moe_text",
    "qwen3_moe",
    "qwen3_next",
)


def require_experts(config: Mapping[str, Any]) -> None:
    """It needs only config.json, so it can come before any weight is downloaded."""
    text_config = config.get("text_config") or config
    has_experts = any("expert" in key and value for key, value in text_config.items())
    if not has_experts and model_type_of(config) not in MODEL_TYPES:
        raise ValueError(
            f"The config.json of this {model_type_of(config)} model names no routed experts, which are all that snug "
            "rounds."
        )


def require_compressible(weights: Weights, group_size: int) -> None:
    _require_source_format(weights)
    _require_tensor_layouts(weights)
    _require_gates_first(weights)
    if not weights.expert_tensors:
        raise ValueError("This model has no routed experts, so there is nothing to compress.")
    if not any(is_rounded(weights, name) for name in weights.expert_tensors):
        raise ValueError("The author of this FP8 checkpoint left every expert in 16 bits; give the BF16 checkpoint.")
    _require_whole_groups(weights, group_size)


def _require_source_format(weights: Weights) -> None:
    if source_of(weights.quantization).kind == "int4":
        raise ValueError("This checkpoint is INT4 already; serve it as it is, or give its cache snug calibrate.")
    if is_fp4(weights.quantization):
        raise ValueError("This checkpoint has 4 bits already; serve it as it is, or give its cache snug calibrate.")
    if weights.quantization and not weights.is_block_fp8:
        raise ValueError(
            f"This checkpoint is FP8 in another form ({weights.quant_method}); "
            'give a BF16 one, or a block-FP8 one whose quant_method is "fp8".'
        )


def _require_tensor_layouts(weights: Weights) -> None:
    tensors = weights.shards.tensors
    for name, info in tensors.items():
        is_known = name in weights.expert_tensors or re.fullmatch(rf"{EXPERT_MODULE}\.weight{FP8_SCALE_SUFFIX}", name)
        if ".experts." in name and not is_known:
            raise ValueError(
                f"vLLM loads INT4 experts as gate, up and down matrices alone, and {name} is none of those; serve the "
                "checkpoint with --quantization snug, which rounds it as it loads."
            )
        has_block_scales = weights.fp8_block_shape and name + FP8_SCALE_SUFFIX in tensors and len(info.shape) == 2
        if info.is_fp8 and name.endswith(".weight") and not has_block_scales:
            raise ValueError(f"{name} is FP8 without block scales; give a BF16 or block-FP8 checkpoint.")


def _require_gates_first(weights: Weights) -> None:
    stack = next((name for name in weights.expert_tensors if name.endswith(".experts.gate_up_proj")), None)
    if stack is not None and not has_gates_first(weights.config):
        raise ValueError(
            f"transformers does not say that {stack} has its gate rows first, so snug cannot take it apart; serve the "
            "checkpoint with --quantization snug, which rounds it as it loads."
        )


def _require_whole_groups(weights: Weights, group_size: int) -> None:
    widths = {weights.expert_shape(modules[0])[1] for modules in weights.expert_tensors.values()}
    undivided = [width for width in widths if width % group_size != 0]
    if not undivided:
        return
    valid_sizes = []
    for size in CHOICES["group_size"]:
        if all(width % size == 0 for width in widths):
            valid_sizes.append(str(size))
    fix = f"use {' or '.join(valid_sizes)}" if valid_sizes else "no group size does, so this model cannot be INT4"
    raise ValueError(f"--group-size {group_size} does not divide the experts' {min(undivided)} columns; {fix}.")


class Scheme(NamedTuple):
    group_size: int
    kept_layer: int | None  # Its experts stay as the source has them.


def experts_file(layer: int) -> str:
    return f"{EXPERTS_FILE_PREFIX}{layer:05}.safetensors"


def is_rounded(weights: Weights, name: str, kept_layer: int | None = None) -> bool:
    """Whether this tensor of the source becomes INT4."""
    if name not in weights.expert_tensors or is_in_layer(name, kept_layer):
        return False
    first_module = weights.expert_tensors[name][0]
    return not weights.is_left_unquantized(first_module)


def can_keep(weights: Weights, layer: int | None) -> bool:
    """Whether the layer has experts that would be rounded, and the output would load as widely with them kept.

    In a compressed-tensors checkpoint, vLLM refuses FP8 experts whose blocks cross two ranks.
    """
    names = [name for name in weights.expert_tensors if is_in_layer(name, layer) and is_rounded(weights, name)]
    if not names or not weights.fp8_block_shape:
        return bool(names)
    down = weights.experts_of(names[0].partition(".experts.")[0])[0].down
    _hidden_size, intermediate_size = weights.expert_shape(down)
    return intermediate_size % (_MOST_RANKS * max(weights.fp8_block_shape)) == 0


def _int4_scheme(scheme: Scheme) -> QuantizationScheme:
    """The pattern leaves the kept layer out, so that in an FP8 checkpoint it falls to the next group."""
    int4 = QuantizationArgs(num_bits=4, type="int", strategy="group", group_size=scheme.group_size)
    exception = "" if scheme.kept_layer is None else rf"(?!.*\blayers\.{scheme.kept_layer}\.)"
    return QuantizationScheme(targets=[f"re:{exception}{EXPERT_MODULE}$"], weights=int4, format="pack-quantized")


def _block_fp8_scheme(block_shape: list[int]) -> QuantizationScheme:
    block_columns = block_shape[1]
    fp8 = QuantizationArgs(num_bits=8, type="float", strategy="block", block_structure=block_shape)
    inputs = QuantizationArgs(num_bits=8, type="float", strategy="group", group_size=block_columns, dynamic=True)
    return QuantizationScheme(targets=["Linear"], weights=fp8, input_activations=inputs, format="float-quantized")


def _unquantized_modules(weights: Weights) -> list[str]:
    """The matrices of an FP8 source that stay in 16 bits."""
    tensors = weights.shards.tensors
    modules = {"lm_head"}  # If it is tied to the embedding, it has no tensor of its own.
    for name, info in tensors.items():
        is_matrix = name.endswith(".weight") and len(info.shape) == 2
        if is_matrix and name + FP8_SCALE_SUFFIX not in tensors and not is_rounded(weights, name):
            modules.add(name.removesuffix(".weight"))
    return sorted(modules)


def quantization_config(weights: Weights, scheme: Scheme) -> dict[str, Any]:
    """The output's "quantization_config". A layer gets the first group that matches it, so the experts come first."""
    groups = {"group_0": _int4_scheme(scheme)}
    overall_format = "pack-quantized"
    ignored = []
    if weights.fp8_block_shape:
        groups["group_1"] = _block_fp8_scheme(weights.fp8_block_shape)
        overall_format = "mixed-precision"
        ignored = _unquantized_modules(weights)
    config = QuantizationConfig(
        config_groups=groups, format=overall_format, quantization_status="compressed", ignore=ignored
    )
    return config.model_dump(mode="json")


def is_unstacked(weights: Weights, name: str) -> bool:
    """Whether a stack that is not rounded is written as single matrices. vLLM's loaders take only one layout."""
    return name in weights.expert_tensors and not name.endswith(".weight")


def _planned_matrix(weights: Weights, module: str, group_size: int) -> dict[str, PlannedTensor]:
    rows, columns = weights.expert_shape(module)
    return {
        f"{module}.weight_packed": ([rows, columns // CODES_PER_WORD], "I32"),
        f"{module}.weight_scale": ([rows, columns // group_size], "F16" if weights.dtype == torch.float16 else "BF16"),
        f"{module}.weight_shape": ([2], "I64"),
    }


def planned_tensors(weights: Weights, scheme: Scheme) -> dict[str, PlannedTensor]:
    """All that the output will hold."""
    planned: dict[str, PlannedTensor] = {}
    for name, info in weights.shards.tensors.items():
        if is_rounded(weights, name, scheme.kept_layer):
            for module in weights.expert_tensors[name]:
                planned |= _planned_matrix(weights, module, scheme.group_size)
        elif is_unstacked(weights, name):
            for module in weights.expert_tensors[name]:
                planned[f"{module}.weight"] = (list(weights.expert_shape(module)), info.dtype)
        elif not is_rounded(weights, name.removesuffix(FP8_SCALE_SUFFIX), scheme.kept_layer):
            planned[output_name(name)] = (info.shape, info.dtype)
    return planned


def output_name(name: str) -> str:
    """Of a tensor that is copied. compressed-tensors has its own name for the scales of block FP8."""
    return name.replace(f".weight{FP8_SCALE_SUFFIX}", ".weight_scale")


def stored_tensors(module: str, codes: torch.Tensor, scales: torch.Tensor) -> dict[str, torch.Tensor]:
    """The three tensors in which compressed-tensors stores one INT4 matrix."""
    if not scales.isfinite().all():
        raise ValueError(f"{module} holds NaN or infinity as {scales.dtype}; download or export it again.")
    tensors = {
        f"{module}.weight_packed": pack_to_int32(codes.to(torch.int8), 4),
        f"{module}.weight_scale": scales,
        f"{module}.weight_shape": torch.tensor(codes.shape),
    }
    return {name: tensor.contiguous().cpu() for name, tensor in tensors.items()}
