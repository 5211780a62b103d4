"""Whether a checkpoint holds the tensors that its config.json describes. Only the shards' headers are read."""

import math
from collections import defaultdict

from quant_methods.formats import source_of
from quant_methods.kernels.int4 import CODES_PER_WORD
from quant_methods.offline.checkpoint.comparison import EXPERT_TENSOR, compare_with_transformers
from quant_methods.offline.checkpoint.weights import FP8_SCALE_SUFFIX, MXFP4_SUFFIX, Weights


def require_whole(weights: Weights) -> None:
    """In a model that transformers does not implement, only the scales and the experts can be checked."""
    _require_described_format(weights)
    missing = _missing_scales(weights) + compare_with_transformers(weights)
    if not missing:
        missing = _missing_in_experts(weights)
    if missing:
        others = f" and {len(missing) - 1:,} more" if len(missing) > 1 else ""
        raise ValueError(
            f"{weights.shards.folder} lacks the tensor {missing[0]}{others}. Either a part of the checkpoint is lost, "
            "or its config.json describes another model; get all of its files from one source."
        )
    _require_described_scale_shapes(weights)


def _quantized_tensors(weights: Weights) -> list[str]:
    names = []
    for name, info in weights.shards.tensors.items():
        is_int4 = name.endswith(".weight_packed")
        is_fp8 = name.endswith(".weight") and info.is_fp8
        is_fp4 = name.endswith((".weight", MXFP4_SUFFIX)) and info.dtype == "U8"
        if is_int4 or is_fp8 or is_fp4:
            names.append(name)
    return names


def _require_described_format(weights: Weights) -> None:
    quantized = _quantized_tensors(weights)
    if quantized and not weights.quantization:
        raise weights.config_mismatch(f"it has no quantization_config, and {quantized[0]} is quantized")
    if weights.quantization and not quantized:
        raise weights.config_mismatch("it has a quantization_config, and no weight is quantized")


def _missing_scales(weights: Weights) -> list[str]:
    tensors = weights.shards.tensors
    missing = []
    for name in _quantized_tensors(weights):
        module, _, parameter = name.rpartition(".")
        if parameter == "weight_packed":
            needed = [f"{module}.weight_scale"]
            if tensors[name].dtype == "I32":  # FP4 is in bytes, and has no such tensor.
                needed.append(f"{module}.weight_shape")
            missing += [companion for companion in needed if companion not in tensors]
            continue
        if name.endswith(MXFP4_SUFFIX):
            missing += {name.removesuffix(MXFP4_SUFFIX) + "_scales"} - tensors.keys()
            continue
        spellings = [name + FP8_SCALE_SUFFIX, name + "_scale", f"{module}.scale"]
        if not any(scale in tensors for scale in spellings):
            missing.append(name + FP8_SCALE_SUFFIX if weights.is_block_fp8 else name + "_scale")
    return missing


def _require_described_scale_shapes(weights: Weights) -> None:
    """Checks the INT4 group size or the FP8 block shape. If there are experts, their scales are enough to show it."""
    tensors = weights.shards.tensors
    group_size = source_of(weights.quantization).group_size
    for name in weights.expert_tensors or tensors:
        shape = tensors[name].shape
        if len(shape) != 2:
            continue
        if name.endswith(".weight_packed") and group_size:
            num_rows, num_words = shape
            scale = name.removesuffix("_packed") + "_scale"
            expected = [num_rows, math.ceil(num_words * CODES_PER_WORD / group_size)]
        elif name + FP8_SCALE_SUFFIX in tensors and weights.fp8_block_shape:
            scale = name + FP8_SCALE_SUFFIX
            expected = [math.ceil(size / step) for size, step in zip(shape, weights.fp8_block_shape, strict=False)]
        else:
            continue
        if tensors[scale].shape != expected:
            raise weights.config_mismatch(f"{scale} has the shape {tensors[scale].shape}, and it describes {expected}")


def _missing_in_experts(weights: Weights) -> list[str]:
    """Each expert must have all that any expert of its layer has. This reaches a drafter too, wherever it is stored."""
    parts_by_stem: dict[str, set[str]] = defaultdict(set)
    num_experts_by_stem: dict[str, int] = defaultdict(int)
    for name in weights.expert_tensors:
        match = EXPERT_TENSOR.fullmatch(name)
        if match:
            stem = match["stem"]
            parts_by_stem[stem].add(match["part"])
            num_experts_by_stem[stem] = max(num_experts_by_stem[stem], int(match["expert"]) + 1)

    missing = []
    for stem, parts in parts_by_stem.items():
        for expert in range(num_experts_by_stem[stem]):
            names = [f"{stem}.{expert}.{part}" for part in sorted(parts)]
            missing += [name for name in names if name not in weights.shards.tensors]
    return missing
