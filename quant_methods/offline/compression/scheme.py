"""What can be compressed, and how compressed-tensors describes and stores the result."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

from quant_methods.formats import source_of
from quant_methods.offline.checkpoint.architecture import model_type_of
from quant_methods.offline.checkpoint.weights import EXPERT, FP8_SCALE, Weights
from quant_methods.options import CHOICES

# Each of vLLM's models loads its experts in its own way, and some drop INT4 ones without a word. So a model type is
# listed only once a test has loaded its output.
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


def refuse_other_models(config: Mapping[str, Any]) -> None:
    """Before any weight is downloaded."""
    kind = model_type_of(config)
    if kind in MODEL_TYPES:
        return
    if not any("expert" in key and value for key, value in (config.get("text_config") or config).items()):
        raise ValueError(
            f"The config.json of this {kind} model names no routed experts, which are all that snug rounds."
        )
    raise ValueError(
        f"snug cannot compress a {kind} model, because vLLM is not known to load the result; use the checkpoint as it "
        f"is. It compresses these: {', '.join(MODEL_TYPES)}."
    )


def refuse_unsupported(weights: Weights, group_size: int) -> None:
    tensors, own = weights.shards.tensors, weights.quantization
    if source_of(own).kind == "int4":
        raise ValueError("This checkpoint is INT4 already; serve it as it is, or give its cache snug calibrate.")
    if own and not (own["quant_method"] == "fp8" and weights.block):
        wanted = 'a BF16 one, or a block-FP8 one whose quant_method is "fp8"'
        raise ValueError(f"This checkpoint is FP8 in another form ({own['quant_method']}); give {wanted}.")
    for name, entry in tensors.items():
        if ".experts." in name and not re.fullmatch(rf"{EXPERT}\.weight({FP8_SCALE})?", name):
            raise ValueError(
                f"snug compresses only experts that are stored as separate matrices, and {name} is not one; "
                "use the checkpoint as it is."
            )
        has_blocks = weights.block and name + FP8_SCALE in tensors and len(entry.shape) == 2
        if entry.dtype.startswith("F8") and name.endswith(".weight") and not has_blocks:
            raise ValueError(f"{name} is FP8 without block scales; give a BF16 or block-FP8 checkpoint.")
    if not weights.experts:
        raise ValueError("This model has no routed experts, so there is nothing to compress.")
    if not any(is_rounded(weights, name) for name in weights.experts):
        raise ValueError("The author of this FP8 checkpoint left every expert in 16 bits; give the BF16 checkpoint.")
    widths = {tensors[name].shape[-1] for name in weights.experts}
    if odd := [width for width in widths if width % group_size]:
        fitting = [str(size) for size in CHOICES["group_size"] if not any(width % size for width in widths)]
        fix = f"use {' or '.join(fitting)}" if fitting else "no group size does, so this model cannot be INT4"
        raise ValueError(f"--group-size {group_size} does not divide the experts' {min(odd)} columns; {fix}.")


def is_rounded(weights: Weights, name: str) -> bool:
    return name in weights.experts and not weights.is_left_out(weights.experts[name][0])


def quantization_config(weights: Weights, group_size: int) -> dict[str, Any]:
    """The first group that matches a layer is its own, so the experts come first."""
    int4 = QuantizationArgs(num_bits=4, type="int", strategy="group", group_size=group_size)
    groups, ignored = [QuantizationScheme(targets=[f"re:{EXPERT}$"], weights=int4, format="pack-quantized")], set()
    if block := weights.block:
        fp8 = QuantizationArgs(num_bits=8, type="float", strategy="block", block_structure=block)
        inputs = QuantizationArgs(num_bits=8, type="float", strategy="group", group_size=block[1], dynamic=True)
        groups.append(
            QuantizationScheme(targets=["Linear"], weights=fp8, input_activations=inputs, format="float-quantized")
        )
        ignored = {"lm_head"} | {
            name.removesuffix(".weight")
            for name, entry in weights.shards.tensors.items()
            if name.endswith(".weight") and len(entry.shape) == 2 and name + FP8_SCALE not in weights.shards.tensors
            if not is_rounded(weights, name)
        }
    return QuantizationConfig(
        config_groups={f"group_{index}": group for index, group in enumerate(groups)},
        format="mixed-precision" if block else "pack-quantized",
        quantization_status="compressed",
        ignore=sorted(ignored),
    ).model_dump(mode="json")


def stored(module: str, codes: torch.Tensor, scales: torch.Tensor) -> dict[str, torch.Tensor]:
    if not scales.isfinite().all():
        raise ValueError(f"{module} holds NaN or infinity as {scales.dtype}; download or export it again.")
    parts = {"packed": pack_to_int32(codes.to(torch.int8), 4), "scale": scales, "shape": torch.tensor(codes.shape)}
    return {f"{module}.weight_{part}": tensor.contiguous().cpu() for part, tensor in parts.items()}
