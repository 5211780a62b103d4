"""Rounds a layer's experts to suit the tokens that reach them. The next layer then sees the rounded ones' output."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from quant_methods.kernels.int4 import Int4, dequantize
from quant_methods.offline.calibration.experts import (
    StreamedExperts,
    TokenChunk,
    in_chunks,
    tokens_routed_to,
)
from quant_methods.offline.checkpoint.weights import Weights
from quant_methods.offline.compression.descent import descend
from quant_methods.offline.compression.gptq import gptq_round
from quant_methods.offline.compression.hessian import Damping, estimate_hessian
from quant_methods.offline.compression.output import Output
from quant_methods.offline.compression.scheme import experts_file, stored_tensors

# Other text excites other directions, and above all other neurons, so the damping is far above the paper's 0.01.
_GATE_UP_DAMPING = Damping(uniform=0.3)
_DOWN_DAMPING = Damping(uniform=0.5, by_column=0.3)
_MEASURED_TOKENS = 2048  # So many show what the rounding of a layer changes.
# Experts are rounded in batches, whose Hessians have about this many elements in all.
_BATCH_ELEMENTS = {"cpu": 1 << 23, "cuda": 1 << 30}

_Tensors = dict[str, torch.Tensor]
_Batch = dict[int, list[TokenChunk]]  # Some experts, by index, each with the tokens that it gets.


class RoundedExperts(StreamedExperts):
    """Rounds a layer's experts by GPTQ when the data reaches them, writes them to a file, and then runs that file.

    Each layer has a file of its own. If an earlier run wrote it, it is only read, so a resumed run computes the same.
    """

    def __init__(self, output: Output, group_size: int, weights: Weights, layer_prefix: str, stock: Any) -> None:
        super().__init__(weights, layer_prefix, stock)
        self.output = output
        self.group_size = group_size
        self.file_name = experts_file(int(re.findall("[0-9]+", layer_prefix)[-1]))
        self.source = StreamedExperts(weights, layer_prefix, stock)
        self.changes = torch.empty(0)  # For each of the first tokens, how far the rounding has moved its output.

    def forward(self, inputs: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        self.output.write(self.file_name, partial(self._round_and_save, inputs, topk_ids, topk_weights))
        outputs = super().forward(inputs, topk_ids, topk_weights)
        measured = slice(_MEASURED_TOKENS)
        source_outputs = self.source(inputs[measured], topk_ids[measured], topk_weights[measured])
        self.changes = (outputs[measured].float() - source_outputs).norm(dim=1)
        return outputs

    def read_matrix(self, module: str) -> torch.Tensor:
        with safe_open(self.output.folder / self.file_name, "pt") as file:
            return self._dequantized(module, file.get_tensor)

    def _dequantized(self, module: str, get_tensor: Callable[[str], torch.Tensor]) -> torch.Tensor:
        packed = get_tensor(f"{module}.weight_packed").to(self.weights.device)
        scales = get_tensor(f"{module}.weight_scale").to(self.weights.device)
        return dequantize(Int4(packed, scales)).to(self.weights.dtype)

    def _round_and_save(
        self, inputs: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, path: Path
    ) -> None:
        hidden_size = inputs.shape[1]
        layer_hessian = _hessian_of_all_tokens(inputs)
        num_experts = len(self.experts)
        batch_size = max(_BATCH_ELEMENTS[inputs.device.type] // hidden_size**2, 1)
        tensors: _Tensors = {}
        for start in range(0, num_experts, batch_size):
            batch: _Batch = {}
            for expert in range(start, min(start + batch_size, num_experts)):
                batch[expert] = tokens_routed_to(expert, topk_ids, topk_weights)
            rounded_gate_up = self._round_gate_and_up(batch, inputs, layer_hessian)
            tensors |= rounded_gate_up
            tensors |= self._round_down(batch, inputs, rounded_gate_up)
        save_file(tensors, path, {"format": "pt"})

    def _round_gate_and_up(self, batch: _Batch, inputs: torch.Tensor, layer_hessian: torch.Tensor) -> _Tensors:
        """An expert that saw few tokens leans on the whole layer's Hessian."""
        inputs_at = partial(inputs.index_select, 0)
        hessians = [estimate_hessian(inputs_at, chunks, layer_hessian, _GATE_UP_DAMPING) for chunks in batch.values()]
        return self._round([list(self.experts[expert].gate_up) for expert in batch], hessians)

    def _round_down(self, batch: _Batch, inputs: torch.Tensor, rounded_gate_up: _Tensors) -> _Tensors:
        """The inputs come from the rounded gate and up. They are each expert's own, so the prior is the identity."""
        hessians = []
        for expert, chunks in batch.items():
            modules = self.experts[expert].gate_up
            gate_up = torch.cat([self._dequantized(module, rounded_gate_up.__getitem__) for module in modules])
            inputs_at = partial(self.intermediate, inputs, expert, gate_up)
            identity = torch.eye(len(gate_up) // len(modules), device=inputs.device)
            hessians.append(estimate_hessian(inputs_at, chunks, identity, _DOWN_DAMPING))
        return self._round([[self.experts[expert].down] for expert in batch], hessians)

    def _round(self, modules_by_expert: list[list[str]], hessians: list[torch.Tensor]) -> _Tensors:
        """Each expert has one Hessian. Its modules share their inputs, so they are rounded as one taller matrix."""
        matrices = torch.stack([self._read_source(modules) for modules in modules_by_expert])
        stacked_hessians = torch.stack(hessians)
        codes, scales = gptq_round(matrices, stacked_hessians, self.group_size, self.weights.dtype)
        codes, scales = descend(matrices, stacked_hessians, codes, scales)
        tensors: _Tensors = {}
        for index, modules in enumerate(modules_by_expert):
            codes_by_module = codes[index].chunk(len(modules))
            scales_by_module = scales[index].chunk(len(modules))
            for module, own_codes, own_scales in zip(modules, codes_by_module, scales_by_module, strict=True):
                tensors |= stored_tensors(module, own_codes, own_scales)
        return tensors

    def _read_source(self, modules: list[str]) -> torch.Tensor:
        return torch.cat([self.weights.expert_matrix(module) for module in modules])


def _hessian_of_all_tokens(inputs: torch.Tensor) -> torch.Tensor:
    num_tokens, hidden_size = inputs.shape
    chunks = in_chunks(torch.arange(num_tokens, device=inputs.device), inputs.new_ones(num_tokens))
    identity = torch.eye(hidden_size, device=inputs.device)
    return estimate_hessian(partial(inputs.index_select, 0), chunks, identity, Damping(uniform=0))


def make_experts(output: Output, group_size: int, weights: Weights, layer_prefix: str, stock: Any) -> StreamedExperts:
    """The stand-in for one layer's experts. If the layer is not to be rounded, the data passes through it as it is."""
    first_expert = weights.experts_of(layer_prefix)[0]
    if weights.is_left_unquantized(first_expert.down):
        return StreamedExperts(weights, layer_prefix, stock)
    return RoundedExperts(output, group_size, weights, layer_prefix, stock)
