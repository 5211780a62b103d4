"""Seeded work for the Triton experts, on any device. It needs only torch and Triton."""

import random
from typing import NamedTuple

import torch

from quant_methods.kernels.experts import cuda, reference
from quant_methods.kernels.int4 import Int4
from quant_methods.kernels.linear.cuda_int4 import to_panels

from rig.tolerances import TENSOR_CORES, assert_close


class ExpertShape(NamedTuple):
    hidden: int
    intermediate: int
    experts: int
    topk: int
    group_size: int = 32

    @property
    def name(self):
        return cuda.shape_name(self.hidden, self.intermediate, self.group_size)


class Weights:
    def __init__(self, shape, dtype, device, local=None):
        def random_int4(rows, columns):
            size = (local or shape.experts, rows)
            packed = torch.randint(256, (*size, columns // 2), dtype=torch.uint8, device=device).view(torch.int32)
            scales = torch.randn(*size, columns // shape.group_size, device=device) / (4 * columns**0.5)
            return Int4(packed, scales.to(dtype))

        self.shape, self.dtype, self.device = shape, dtype, device
        self.int4 = random_int4(2 * shape.intermediate, shape.hidden), random_int4(shape.hidden, shape.intermediate)
        self.panels = to_panels(self.int4[0], gated=True), to_panels(self.int4[1])


class ExpertsCase:
    """`fill` draws new inputs into the same tensors, as a step does before a graph is replayed."""

    def __init__(self, weights, tokens, tiling, expert_map=None, padding=0):
        self.weights, self.tiling, self.expert_map, self.padding = weights, tiling, expert_map, padding
        hidden, intermediate, _, topk, _ = weights.shape
        self.x = torch.empty(tokens, hidden, dtype=weights.dtype, device=weights.device)
        self.topk_weights = self.x.new_empty(tokens, topk, dtype=torch.float32)
        self.topk_ids = self.x.new_empty(tokens, topk, dtype=torch.int32)
        self.out = torch.empty_like(self.x)
        self.room = self.x.new_empty(tokens * topk, intermediate), self.x.new_empty(tokens * topk, hidden)

    def fill(self):
        """One expert gets no token. Padded rows hold NaN, and choose no expert."""
        scores = torch.rand(len(self.x), self.weights.shape.experts, device=self.x.device)
        scores[:, torch.randint(scores.shape[1], ()).item()] = -1
        self.topk_weights[:], self.topk_ids[:] = scores.topk(self.weights.shape.topk)
        self.x.normal_()[:, 0] *= 8
        self.x[len(self.x) - self.padding :], self.topk_ids[len(self.x) - self.padding :] = torch.nan, -1
        for tensor in (self.out, *self.room):
            tensor.fill_(torch.nan)

    def launch(self):
        routes = self.x, self.topk_weights, self.topk_ids
        cuda.experts(*routes, *self.weights.panels, self.expert_map, self.tiling, self.out, *self.room)

    def expected(self):
        return reference.experts(
            self.x.nan_to_num(), self.topk_weights, self.topk_ids, *self.weights.int4, self.expert_map
        )

    def check(self):
        assert_close(self.out, self.expected(), TENSOR_CORES)


def random_experts(seed, device, tiling):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    group_size, dtype = (32, 64, 128)[seed % 3], (torch.bfloat16, torch.float16)[seed % 2]
    hidden, intermediate = (group_size * rng.randint(1, most // group_size) for most in (416, 160))
    shape = ExpertShape(hidden, intermediate, rng.randint(5, 7), rng.randint(2, 4), group_size)
    local, expert_map = None, None
    if rng.random() < 0.5:
        local = shape.experts - 1
        expert_map = (torch.randperm(shape.experts) - 1).to(device, torch.int32)
    tokens = rng.randint(2, 3) if tiling.block == 1 else rng.randint(3, 3 * tiling.block)
    return ExpertsCase(Weights(shape, dtype, device, local), tokens, tiling, expert_map, rng.randint(0, 1))
