"""Routed experts on the CPU. The assignments are sorted by expert, so that each expert's weights are read once.

A row, here, is an assignment's place in that order. An assignment that has no expert on this rank gets none.
"""

from collections.abc import Callable
from typing import Literal

import numba
import numpy as np
import torch

from quant_methods.kernels.experts.cpu_activation import activate
from quant_methods.kernels.experts.form import SWIGLU, Activation, Biases
from quant_methods.kernels.int4 import CODES_PER_WORD
from quant_methods.kernels.linear import cpu, cpu_bf16, cpu_fp8, cpu_int4, cpu_mxfp4
from quant_methods.kernels.linear.cpu_fp8 import Fp8
from quant_methods.kernels.linear.cpu_int4 import CpuPanels
from quant_methods.kernels.linear.cpu_mxfp4 import Mxfp4
from quant_methods.kernels.simd import threads
from quant_methods.kernels.simd import vectors as v
from quant_methods.kernels.simd.launches import launch, scratch
from quant_methods.kernels.simd.vectors import LANES, ONE, Array

_CHUNK_TOKENS = 512  # This bounds the scratch memory, which holds a row for each assignment.

Weights = CpuPanels | Fp8 | Mxfp4 | torch.Tensor
Projection = Literal["w13", "w2"]
# add_lora(projection, row_tokens, row_starts, inputs, out) adds LoRA's share to a projection's float32 rows in `out`.
AddLora = Callable[[Projection, Array, Array, torch.Tensor, torch.Tensor], None]


@v.serial
def _sort_assignments(topk_ids: Array, topk: int, row_tokens: Array, row_starts: Array, assignment_rows: Array) -> None:
    """A counting sort of `topk_ids`, [tokens, topk]. It fills these:

    row_tokens       [assignments]    the token of each row
    row_starts       [experts + 1]    each expert's first row, and then the number of rows
    assignment_rows  [assignments]    each assignment's row, or -1
    """
    num_experts = len(row_starts) - 1
    row_starts.fill(0)
    for expert in topk_ids:
        if 0 <= expert < num_experts:
            row_starts[expert + 1] += 1
    for expert in range(num_experts):
        row_starts[expert + 1] += row_starts[expert]

    next_rows = row_starts.copy()
    for assignment, expert in enumerate(topk_ids):
        assignment_rows[assignment] = -1
        if 0 <= expert < num_experts:
            row = next_rows[expert]
            assignment_rows[assignment] = row
            row_tokens[row] = assignment // topk
            next_rows[expert] += 1


@v.threaded
def _add_biases(rows: Array, row_starts: Array, biases: Array, width: int) -> None:
    """`rows` is [rows, width], and `biases` is [experts, width]."""
    for expert in numba.prange(len(row_starts) - 1):
        for row in range(row_starts[expert], row_starts[expert + 1]):
            for i in range(0, width, LANES):
                total = v.load(rows, row * width + i, ONE) + v.load(biases, expert * width + i, ONE)
                v.store(rows, row * width + i, ONE, total)


@v.inlined
def _sum_token(
    expert_outputs: Array, assignment_rows: Array, topk_weights: Array, token: int, topk: int, width: int, out: Array
) -> None:
    for i in range(0, width, LANES):
        total = v.zeros(ONE, ONE)
        for assignment in range(token * topk, (token + 1) * topk):
            row = v.element(assignment_rows, assignment)
            if row >= 0:
                total += v.load(expert_outputs, row * width + i, ONE) * v.splat(topk_weights, assignment, ONE)
        v.store(out, token * width + i, ONE, total)


@v.threaded
def _weighted_sum(
    expert_outputs: Array, assignment_rows: Array, topk_weights: Array, topk: int, width: int, out: Array
) -> None:
    """out[token] = the sum over its assignments a of topk_weights[a] * expert_outputs[assignment_rows[a]].

    `expert_outputs` is [rows, width], and `out` is [tokens, width].
    """
    if len(expert_outputs) < threads.MANY_ELEMENTS:
        for token in range(len(assignment_rows) // topk):
            _sum_token(expert_outputs, assignment_rows, topk_weights, np.int64(token), topk, width, out)
    else:
        for token in numba.prange(len(assignment_rows) // topk):
            _sum_token(expert_outputs, assignment_rows, topk_weights, np.int64(token), topk, width, out)


def _grouped_linear(x: torch.Tensor, x_rows: Array, row_starts: Array, weight: Weights, out: torch.Tensor) -> None:
    if isinstance(weight, CpuPanels):
        cpu_int4.grouped_linear(x, x_rows, row_starts, weight, out)
    elif isinstance(weight, Fp8):
        cpu_fp8.grouped_linear(x, x_rows, row_starts, weight, out)
    elif isinstance(weight, Mxfp4):
        cpu_mxfp4.grouped_linear(x, x_rows, row_starts, weight, out)
    else:
        cpu.grouped_linear(x, x_rows, row_starts, weight, out)


def _sizes(w2: Weights) -> tuple[int, int]:
    """The number of experts, and the intermediate size."""
    if isinstance(w2, CpuPanels):
        num_experts, _, num_words, _ = w2.packed.shape
        return num_experts, num_words * CODES_PER_WORD
    if isinstance(w2, Mxfp4):
        num_experts, _, num_bytes = w2.codes.shape
        return num_experts, 2 * num_bytes
    matrices = w2.codes if isinstance(w2, Fp8) else w2
    num_experts, _, intermediate_size = matrices.shape
    return num_experts, intermediate_size


def experts(
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    w13: Weights,
    w2: Weights,
    expert_map: torch.Tensor | None = None,
    activation: Activation = SWIGLU,
    biases: Biases | None = None,
    add_lora: AddLora | None = None,
) -> torch.Tensor:
    """As `reference.experts`. `LANES` divides the hidden size and the intermediate size."""
    layer = (w13, w2, expert_map, activation, biases)
    # LoRA finds a token's adapter by its place in the whole batch, so a batch with LoRA is not cut.
    if len(x) <= _CHUNK_TOKENS or add_lora is not None:
        return _experts_of_chunk(x, topk_weights, topk_ids, *layer, add_lora)
    outputs = []
    for first_token in range(0, len(x), _CHUNK_TOKENS):
        chunk = slice(first_token, first_token + _CHUNK_TOKENS)
        outputs.append(_experts_of_chunk(x[chunk], topk_weights[chunk], topk_ids[chunk], *layer, None))
    return torch.cat(outputs)


def _experts_of_chunk(
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    w13: Weights,
    w2: Weights,
    expert_map: torch.Tensor | None,
    activation: Activation,
    biases: Biases | None,
    add_lora: AddLora | None,
) -> torch.Tensor:
    if expert_map is not None:
        topk_ids = torch.where(topk_ids < 0, -1, expert_map[topk_ids])
    num_experts, intermediate_size = _sizes(w2)
    num_tokens, topk = topk_ids.shape
    num_assignments = num_tokens * topk
    hidden_size = x.shape[1]

    # A replay runs only the kernels, so Python must not size anything by what they write. LoRA is never replayed.
    row_tokens = np.empty(num_assignments, np.int64)
    row_starts = np.empty(num_experts + 1, np.int64)
    assignment_rows = np.empty(num_assignments, np.int64)
    launch(_sort_assignments, topk_ids.int().contiguous(), topk, row_tokens, row_starts, assignment_rows)

    gate_up = scratch("gate_up", num_assignments, (2 if activation.is_gated else 1) * intermediate_size)
    _grouped_linear(x, row_tokens, row_starts, w13, gate_up)
    if biases is not None:
        launch(_add_biases, gate_up, row_starts, biases.w13, gate_up.shape[1])
    if add_lora is not None:
        lora_tokens = row_tokens[: row_starts[-1]]
        add_lora("w13", lora_tokens, row_starts, x[lora_tokens].float(), gate_up)

    w2_takes_bf16 = isinstance(w2, torch.Tensor) and cpu_bf16.serves(x.dtype, w2)
    activated_dtype = x.dtype if w2_takes_bf16 else torch.float32
    activated = scratch("activated", num_assignments, intermediate_size, dtype=activated_dtype)
    activate(gate_up, row_starts, activation, activated)

    expert_outputs = scratch("expert_outputs", num_assignments, hidden_size)
    _grouped_linear(activated, np.arange(num_assignments), row_starts, w2, expert_outputs)
    if biases is not None:
        launch(_add_biases, expert_outputs, row_starts, biases.w2, hidden_size)
    if add_lora is not None:
        add_lora("w2", lora_tokens, row_starts, activated.float(), expert_outputs)

    out = x.new_empty(x.shape)
    launch(_weighted_sum, expert_outputs, assignment_rows, topk_weights.float().contiguous(), topk, hidden_size, out)
    return out
