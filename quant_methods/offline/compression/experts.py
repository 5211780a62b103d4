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
from quant_methods.offline.calibration.experts import Routes, StreamedExperts, in_chunks, routes_to
from quant_methods.offline.checkpoint.weights import Weights, require_finite
from quant_methods.offline.compression.gptq import compensated_codes
from quant_methods.offline.compression.output import Output
from quant_methods.offline.compression.scheme import stored

# Other text excites other directions, and above all other neurons, so moments are damped far more than is usual.
_INPUT_DAMPING, _HIDDEN_DAMPING = 0.3, 1.0
_PRIOR_TOKENS = 1  # For each column: an expert that saw no more than this leans on the prior for half or more.
_STRIPS = 4  # A moment is symmetric, and four strips cover its triangle with five eighths of the products.
_BATCH_ELEMENTS = {"cpu": 1 << 23, "cuda": 1 << 30}  # Of the second moments that are solved together.


def _add_gram(moment: torch.Tensor, rows: torch.Tensor) -> None:
    """Fills only the upper triangle. The rows had 16 bits, so the products may too; the sums stay in float32."""
    before, strip = torch.get_float32_matmul_precision(), -(-len(moment) // _STRIPS)
    torch.set_float32_matmul_precision("medium")
    try:
        for start in range(0, len(moment), strip):
            moment[start : start + strip, start:].addmm_(rows[:, start : start + strip].T, rows[:, start:])
    finally:
        torch.set_float32_matmul_precision(before)


def blended_moment(
    rows_of: Callable[[torch.Tensor], torch.Tensor], routes: list[Routes], prior: torch.Tensor, damping: float
) -> torch.Tensor:
    """The second moment of the tokens' rows, weighted by their shares. Before damping, its diagonal's mean is 1."""
    moment, shares = torch.zeros_like(prior), torch.cat([own for _, own in routes])
    for tokens, own in routes:
        _add_gram(moment, rows_of(tokens).float().mul_(own.sqrt()[:, None]))
    moment = moment.triu().add_(moment.triu(1).T)
    require_finite(moment)
    seen = shares.sum() ** 2 / (shares.square().sum() + 1e-30)  # Tokens, had all counted alike.
    trust = seen / (seen + _PRIOR_TOKENS * len(prior))
    moment = torch.lerp(prior, moment / (moment.diagonal().mean() + 1e-30), trust)
    moment.diagonal().add_(damping)
    return moment


class RoundedExperts(StreamedExperts):
    """Each layer has a file of its own. One that an earlier run wrote is read, so a rerun computes the same."""

    def __init__(self, output: Output, group_size: int, weights: Weights, layer: str, activation: Any) -> None:
        super().__init__(weights, layer, activation)
        self.output, self.group_size = output, group_size
        self.file = f"experts-{int(re.findall('[0-9]+', layer)[-1]):05}.safetensors"

    def _round(self, experts: range, parts: slice, moments: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        tensors: dict[str, torch.Tensor] = {}
        names = [self.names[expert][parts] for expert in experts]
        matrices = torch.stack([torch.cat([*map(self.weights.expert_matrix, modules)]) for modules in names])
        rounded = compensated_codes(matrices, torch.stack(moments), self.group_size, self.weights.dtype)
        for modules, codes, scales in zip(names, *rounded, strict=True):
            for one in zip(modules, codes.chunk(len(modules)), scales.chunk(len(modules)), strict=True):
                tensors |= stored(*one)
        return tensors

    def _values(self, read: Callable[[str], torch.Tensor], module: str) -> torch.Tensor:
        packed, scales = (read(f"{module}.weight_{part}").to(self.weights.device) for part in ("packed", "scale"))
        return dequantize(Int4(packed, scales)).to(self.weights.dtype)

    def _write(self, inputs: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor, path: Path) -> None:
        tensors: dict[str, torch.Tensor] = {}
        columns, rows_of = inputs.shape[1], partial(inputs.index_select, 0)
        everything = in_chunks(torch.arange(len(inputs), device=inputs.device), inputs.new_ones(len(inputs)))
        # The prior of an expert's inputs is the whole layer's. Its own neurons have none but to count alike.
        layer = blended_moment(rows_of, everything, torch.eye(columns, device=inputs.device), 0)
        batch, count = max(_BATCH_ELEMENTS[inputs.device.type] // columns**2, 1), len(self.names)
        for experts in (range(count)[start : start + batch] for start in range(0, count, batch)):
            routed = [routes_to(expert, chosen, shares) for expert in experts]
            moments = [blended_moment(rows_of, routes, layer, _INPUT_DAMPING) for routes in routed]
            tensors |= self._round(experts, slice(2), moments)
            moments = []
            for expert, routes in zip(experts, routed, strict=True):
                gate, up = (self._values(tensors.__getitem__, module) for module in self.names[expert][:2])
                alike = torch.eye(len(gate), device=inputs.device)
                moments.append(blended_moment(partial(self.hidden, inputs, gate, up), routes, alike, _HIDDEN_DAMPING))
            tensors |= self._round(experts, slice(2, 3), moments)
        save_file(tensors, path, {"format": "pt"})

    def matrices(self, expert: int) -> list[torch.Tensor]:
        with safe_open(self.output.folder / self.file, "pt") as file:
            return [self._values(file.get_tensor, module) for module in self.names[expert]]

    def forward(self, inputs: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        self.output.write(self.file, partial(self._write, inputs, chosen, shares))
        return super().forward(inputs, chosen, shares)


def experts_for(output: Output, group_size: int, weights: Weights, layer: str, activation: Any) -> StreamedExperts:
    """Data passes through a layer that is not to be rounded as it is."""
    first_gate = weights.experts_of(layer)[0][0]
    if weights.is_left_out(first_gate):
        return StreamedExperts(weights, layer, activation)
    return RoundedExperts(output, group_size, weights, layer, activation)
