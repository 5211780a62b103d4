"""A checkpoint's weights as plain numbers, whichever format holds them.

A *tensor* is what a shard stores, such as "model.layers.0.mlp.experts.3.up_proj.weight". A *module* is one matrix of
one expert, such as "model.layers.0.mlp.experts.3.up_proj". Most tensors of experts hold one module, but Granite's hold
many.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from quant_methods.formats import source_of
from quant_methods.kernels.int4 import Int4, dequantize
from quant_methods.offline.checkpoint.identity import Identity, source_identity
from quant_methods.offline.checkpoint.shards import Shards
from quant_methods.options import NAME

# A compressed checkpoint's config.json has this pattern as its target.
EXPERT_MODULE = r".*\.experts\.\d+\.(gate_proj|up_proj|down_proj|w1|w2|w3)"
FP8_SCALE_SUFFIX = "_scale_inv"  # Block FP8 adds it to the name of a weight, to name its scales.

_SINGLE_TENSOR = re.compile(rf"(?P<module>{EXPERT_MODULE})\.weight(_packed)?")
# Granite stacks a layer's experts. Each gets its own names, since compressed-tensors knows only single matrices.
_STACKED_TENSOR = re.compile(r"(?P<stem>.*\.block_sparse_moe)\.(?P<stack>input_linear|output_linear)\.weight")
_MATRICES_OF_STACK = {"input_linear": ("gate_proj", "up_proj"), "output_linear": ("down_proj",)}


class ExpertModules(NamedTuple):
    """The names of one expert's three matrices."""

    gate: str
    up: str
    down: str


_USUAL_NAMES = ExpertModules(gate="gate_proj", up="up_proj", down="down_proj")
_MIXTRAL_NAMES = ExpertModules(gate="w1", up="w3", down="w2")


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
        if source_of(self.quantization).kind == "other":
            raise ValueError(
                f"snug cannot read this {self.quant_method} checkpoint. It reads 16 bits, FP8 with dynamic "
                "activation scales and symmetric compressed-tensors INT4; give the model in one of those."
            )
        self.fp8_block_shape = _fp8_block_shape(self.quantization or {})

        self.expert_tensors: dict[str, list[str]] = {}  # It has the modules in each tensor of routed experts.
        self._tensor_of_module: dict[str, str] = {}
        for name in shards.tensors:
            modules = self._modules_in(name)
            if modules:
                self.expert_tensors[name] = modules
                self._tensor_of_module.update(dict.fromkeys(modules, name))

    def _modules_in(self, name: str) -> list[str]:
        """The experts' matrices that a tensor holds, in the order in which it holds them."""
        single = _SINGLE_TENSOR.fullmatch(name)
        if single:
            return [single["module"]]
        stacked = _STACKED_TENSOR.fullmatch(name)
        if not stacked:
            return []
        num_experts = self.shards.tensors[name].shape[0]
        modules = []
        for expert in range(num_experts):
            for matrix in _MATRICES_OF_STACK[stacked["stack"]]:
                modules.append(f"{stacked['stem']}.experts.{expert}.{matrix}")
        return modules

    @property
    def is_block_fp8(self) -> bool:
        """Whether this is block FP8 as DeepSeek stores it. compressed-tensors names the scales otherwise."""
        return self.quant_method == "fp8" and self.fp8_block_shape is not None

    def identity(self) -> Identity:
        """A compressed checkpoint has its source's identity."""
        return source_identity(self.shards.files, self.config.get(NAME))

    def is_left_unquantized(self, module: str) -> bool:
        """Whether the author of an FP8 checkpoint kept this expert's matrix in 16 bits. It is then not rounded."""
        info = self.shards.tensors[self._tensor_of_module[module]]
        return bool(self.quantization) and info.dtype in ("BF16", "F16", "F32")

    def experts_of(self, layer_prefix: str) -> list[ExpertModules]:
        """The modules of each expert under a prefix, such as "model.layers.0."."""
        refusal = f"{layer_prefix}* does not have a separate gate, up and down matrix for each expert"
        modules = [module for module in self._tensor_of_module if module.startswith(layer_prefix)]
        num_experts = len(modules) // 3
        if num_experts == 0:
            raise self.cannot_run_data(refusal)
        stem, _expert, matrix = modules[0].rsplit(".", 2)
        names = _MIXTRAL_NAMES if matrix in _MIXTRAL_NAMES else _USUAL_NAMES
        experts = []
        for expert in range(num_experts):
            own_modules = ExpertModules._make(f"{stem}.{expert}.{name}" for name in names)
            if not all(module in self._tensor_of_module for module in own_modules):
                raise self.cannot_run_data(refusal)
            experts.append(own_modules)
        return experts

    def expert_matrix(self, module: str) -> torch.Tensor:
        """One matrix of one expert, in the model's dtype."""
        name = self._tensor_of_module[module]
        is_stacked = not name.startswith(module)
        if not is_stacked:
            return self.read(name).to(self.dtype)
        # A stack is [experts, rows, columns], with each expert's matrices one below the other.
        info = self.shards.tensors[name]
        modules = self.expert_tensors[name]
        matrices_per_expert = len(modules) // info.shape[0]
        expert, matrix = divmod(modules.index(module), matrices_per_expert)
        with safe_open(info.file, "pt") as shard:
            matrices = shard.get_slice(name)[expert].chunk(matrices_per_expert)
            return matrices[matrix].to(self.device, self.dtype)

    def read(self, name: str) -> torch.Tensor:
        """A quantized weight comes as float32, and any other tensor as it is stored."""
        tensor = self.shards.read(name).to(self.device)
        scale_name = self._scale_name(name)
        if scale_name is None:
            return tensor
        scales = self.shards.read(scale_name).to(self.device)
        if name.endswith("_packed"):
            return dequantize(Int4(tensor, scales))
        for axis, block_size in enumerate(self.fp8_block_shape or ()):
            # The last FP8 block along an axis may be short.
            scales = scales.repeat_interleave(block_size, axis).narrow(axis, 0, tensor.shape[axis])
        return tensor.float().mul_(scales)

    def _scale_name(self, name: str) -> str | None:
        weight_name = name.removesuffix("_packed")
        if not weight_name.endswith(".weight"):
            return None
        for suffix in (FP8_SCALE_SUFFIX, "_scale"):
            if weight_name + suffix in self.shards.tensors:
                return weight_name + suffix
        return None

    def config_mismatch(self, finding: str) -> ValueError:
        return ValueError(
            f"The config.json of {self.shards.folder} does not match its weights: {finding}; "
            "use the config.json that they were saved with."
        )

    def cannot_run_data(self, cause: str) -> "CannotRunData":
        return CannotRunData(f"snug cannot run data through a {self.text_config.get('model_type')} model: {cause}")
