"""A checkpoint's weights as plain numbers, whichever format holds them."""

from collections.abc import Mapping
from typing import Any

import torch
from safetensors import safe_open

from quant_methods.formats import source_of
from quant_methods.kernels.int4 import Int4, dequantize
from quant_methods.offline.checkpoint.experts import ExpertModules, experts_under, modules_by_tensor, places_in
from quant_methods.offline.checkpoint.fp4 import dequantize_fp4, is_fp4
from quant_methods.offline.checkpoint.identity import Identity, source_identity
from quant_methods.offline.checkpoint.shards import Shards
from quant_methods.options import NAME

FP8_SCALE_SUFFIX = "_scale_inv"  # Block FP8 adds it to the name of a weight, to name its scales.
MXFP4_SUFFIX = "_blocks"  # gpt-oss adds it to the name of a stack.


class CannotRunData(ValueError):
    """transformers cannot run this model one layer at a time. Its experts can still be rounded plainly."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason}. Use the model without a calibration.")
        self.reason = reason


def require_finite(*tensors: torch.Tensor) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise ValueError(
            "The model computes NaN or infinity on this data: a weight is damaged, or its dtype overflows."
        )


def _fp8_block_shape(quantization: Mapping[str, Any]) -> list[int] | None:
    """The rows and columns that share a scale, in either format that can describe them."""
    shapes = [quantization.get("weight_block_size")]
    for group in quantization.get("config_groups", {}).values():
        group_weights = group.get("weights") or {}
        shapes.append(group_weights.get("block_structure"))
    return next((shape for shape in shapes if shape), None)


def _model_dtype(config: Mapping[str, Any]) -> torch.dtype:
    """Like vLLM, it takes BF16 unless the checkpoint is FP16."""
    for part in (config, config.get("text_config") or {}):
        name = part.get("dtype") or part.get("torch_dtype")
        if name:
            return torch.float16 if name == "float16" else torch.bfloat16
    return torch.bfloat16


class Weights:
    """A checkpoint's shards together with its config.json, which says how to read them."""

    def __init__(self, shards: Shards, config: Mapping[str, Any]) -> None:
        self.shards = shards
        self.config = config
        nested_config = config.get("text_config") or {}
        self.text_config = nested_config or config
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.dtype = _model_dtype(config)

        self.quantization = config.get("quantization_config") or nested_config.get("quantization_config")
        self.quant_method = (self.quantization or {}).get("quant_method")
        if source_of(self.quantization).kind == "other" and not is_fp4(self.quantization):
            raise ValueError(
                f"snug cannot read this {self.quant_method} checkpoint. It reads 16 bits, FP8 with dynamic "
                "activation scales, symmetric compressed-tensors INT4, MXFP4 and NVFP4; give the model in one of those."
            )
        self.fp8_block_shape = _fp8_block_shape(self.quantization or {})

        self._places = places_in(shards.tensors)
        self.expert_tensors = modules_by_tensor(self._places)  # The modules in each tensor of routed experts.

    @property
    def is_block_fp8(self) -> bool:
        """Whether this is block FP8 as DeepSeek stores it. compressed-tensors names the scales otherwise."""
        return self.quant_method == "fp8" and self.fp8_block_shape is not None

    def identity(self) -> Identity:
        """A compressed checkpoint has its source's identity."""
        return source_identity(self.shards.files, self.config.get(NAME))

    def is_left_unquantized(self, module: str) -> bool:
        """Whether the author of an FP8 checkpoint kept this expert's matrix in 16 bits. It is then not rounded."""
        info = self.shards.tensors[self._places[module].tensor]
        return bool(self.quantization) and info.dtype in ("BF16", "F16", "F32")

    def experts_of(self, layer_prefix: str) -> list[ExpertModules]:
        """For a prefix such as "model.layers.0.". It is empty if they are stored in a way that snug does not know."""
        return experts_under(self._places, layer_prefix)

    def expert_shape(self, module: str) -> tuple[int, int]:
        """The rows and the columns of a matrix that is stored in 8 bits or more."""
        place = self._places[module]
        rows, columns = self.shards.tensors[place.tensor].shape[-2:][:: -1 if place.is_transposed else 1]
        return rows // place.num_parts, columns

    def expert_matrix(self, module: str) -> torch.Tensor:
        """One matrix of one expert, in the model's dtype."""
        place = self._places[module]
        stored = self.read(place.tensor, place.expert)
        matrices = (stored.T if place.is_transposed else stored).chunk(place.num_parts)
        return matrices[place.part].to(self.dtype).contiguous()

    def read(self, name: str, expert: int | None = None) -> torch.Tensor:
        """A quantized weight comes as float32, and any other tensor as it is stored. `expert` indexes a stack."""
        tensor = self._read_stored(name, expert)
        scale_name = self._scale_name(name)
        if scale_name is None:
            return tensor
        scales = self._read_stored(scale_name, expert)
        if tensor.dtype == torch.uint8:
            return dequantize_fp4(tensor, scales) * self._global_scale(name)
        if name.endswith("_packed"):
            return dequantize(Int4(tensor, scales))
        for axis, block_size in enumerate(self.fp8_block_shape or (), start=-2):
            # The last FP8 block along an axis may be short.
            scales = scales.repeat_interleave(block_size, axis).narrow(axis, 0, tensor.shape[axis])
        return tensor.float().mul_(scales)

    def _read_stored(self, name: str, expert: int | None) -> torch.Tensor:
        if expert is None:
            return self.shards.read(name).to(self.device)
        with safe_open(self.shards.tensors[name].file, "pt") as shard:
            return shard.get_slice(name)[expert].to(self.device)

    def _scale_name(self, name: str) -> str | None:
        if name.endswith(MXFP4_SUFFIX):
            return name.removesuffix(MXFP4_SUFFIX) + "_scales"
        weight_name = name.removesuffix("_packed")
        if not weight_name.endswith(".weight") and name not in self.expert_tensors:
            return None
        for suffix in (FP8_SCALE_SUFFIX, "_scale"):
            if weight_name + suffix in self.shards.tensors:
                return weight_name + suffix
        return None

    def _global_scale(self, name: str) -> float:
        """NVFP4 has one for each matrix. ModelOpt stores the factor, and compressed-tensors its inverse."""
        weight_name = name.removesuffix("_packed")
        if f"{weight_name}_scale_2" in self.shards.tensors:
            return float(self.shards.read(f"{weight_name}_scale_2"))
        if f"{weight_name}_global_scale" in self.shards.tensors:
            return 1 / float(self.shards.read(f"{weight_name}_global_scale"))
        return 1.0

    def config_mismatch(self, finding: str) -> ValueError:
        return ValueError(
            f"The config.json of {self.shards.folder} does not match its weights: {finding}; "
            "use the config.json that they were saved with."
        )

    def cannot_run_data(self, cause: str) -> "CannotRunData":
        return CannotRunData(f"snug cannot run data through a {self.text_config.get('model_type')} model: {cause}")
