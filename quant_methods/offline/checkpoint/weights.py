"""A checkpoint's weights as plain numbers, whichever format holds them."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from safetensors import safe_open

from quant_methods.formats import source_of
from quant_methods.kernels.int4 import Int4, dequantize
from quant_methods.offline.checkpoint.identity import Identity, source_identity
from quant_methods.offline.checkpoint.shards import Shards
from quant_methods.options import NAME

EXPERT = r".*\.experts\.\d+\.(gate_proj|up_proj|down_proj|w1|w2|w3)"
FP8_SCALE = "_scale_inv"
_PARTS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
# Granite stacks a layer's experts. Each gets its own names, since compressed-tensors knows only single matrices.
_STACKED = {"input_linear": ("gate_proj", "up_proj"), "output_linear": ("down_proj",)}


def require_finite(*tensors: torch.Tensor) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise ValueError(
            "The model computes NaN or infinity on this data: a weight is damaged, or its dtype overflows."
        )


class Weights:
    def __init__(self, shards: Shards, config: Mapping[str, Any]) -> None:
        self.shards, self.config, text = shards, config, config.get("text_config") or {}
        self.text_config = text or config
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.quantization = config.get("quantization_config") or text.get("quantization_config")
        own = self.quantization or {}
        if source_of(self.quantization).kind == "other":
            raise ValueError(
                f"snug cannot read this {own.get('quant_method')} checkpoint. It reads 16 bits, FP8 with dynamic "
                "activation scales and symmetric compressed-tensors INT4; give the model in one of those."
            )
        groups = [group.get("weights") or {} for group in own.get("config_groups", {}).values()]
        blocks = own.get("weight_block_size"), *(group.get("block_structure") for group in groups)
        self.block = next(filter(None, blocks), None)
        dtypes = (part.get(key) for part in (config, text) for key in ("dtype", "torch_dtype"))
        self.dtype = torch.float16 if next(filter(None, dtypes), None) == "float16" else torch.bfloat16  # As vLLM.
        self.experts = {name: modules for name in shards.tensors if (modules := self._modules_in(name))}
        self._homes = {module: name for name, modules in self.experts.items() for module in modules}

    def _modules_in(self, name: str) -> list[str]:
        """The experts' matrices that a tensor holds, in order."""
        if re.fullmatch(rf"{EXPERT}\.weight(_packed)?", name):
            return [name.rpartition(".")[0]]
        if found := re.fullmatch(r"(.*\.block_sparse_moe)\.(input_linear|output_linear)\.weight", name):
            count = self.shards.tensors[name].shape[0]
            return [f"{found[1]}.experts.{expert}.{part}" for expert in range(count) for part in _STACKED[found[2]]]
        return []

    def identity(self) -> Identity:
        """A compressed checkpoint goes by its source's."""
        return source_identity(self.shards.files, self.config.get(NAME))

    def is_left_out(self, module: str) -> bool:
        """Whether the author of an FP8 checkpoint kept this expert's matrix in 16 bits. It is then not rounded."""
        return bool(self.quantization) and self.shards.tensors[self._homes[module]].dtype in ("BF16", "F16", "F32")

    def experts_of(self, layer: str) -> list[list[str]]:
        """The gate, up and down modules of each expert under a prefix."""
        first = next((module for module in self._homes if module.startswith(layer)), "")
        stem, _, part = first.rpartition(".")
        parts, count = _PARTS[part in _PARTS[1]], sum(module.startswith(layer) for module in self._homes) // 3
        experts = [[f"{stem.rpartition('.')[0]}.{expert}.{part}" for part in parts] for expert in range(count)]
        if not experts or not all(module in self._homes for modules in experts for module in modules):
            raise ValueError(
                f"snug cannot run data through a {self.text_config.get('model_type')} model: {layer}* does not have a "
                "separate gate, up and down matrix for each expert. Use the model without a calibration."
            )
        return experts

    def expert_matrix(self, module: str) -> torch.Tensor:
        if len(modules := self.experts[name := self._homes[module]]) == 1 and name.startswith(module):
            return self.read(name).to(self.dtype)
        entry = self.shards.tensors[name]
        parts = len(modules) // entry.shape[0]
        expert, part = divmod(modules.index(module), parts)
        with safe_open(entry.file, "pt") as shard:
            return shard.get_slice(name)[expert].chunk(parts)[part].to(self.device, self.dtype)

    def read(self, name: str) -> torch.Tensor:
        """Quantized weights come as float32."""
        tensor, stem = self.shards.read(name).to(self.device), name.removesuffix("_packed")
        scales = [stem + suffix for suffix in (FP8_SCALE, "_scale") if stem + suffix in self.shards.tensors]
        if not (scales and stem.endswith(".weight")):
            return tensor
        scale = self.shards.read(scales[0]).to(self.device)
        if name != stem:
            return dequantize(Int4(tensor, scale))
        for axis, size in enumerate(self.block or ()):
            scale = scale.repeat_interleave(size, axis).narrow(axis, 0, tensor.shape[axis])
        return tensor.float().mul_(scale)
