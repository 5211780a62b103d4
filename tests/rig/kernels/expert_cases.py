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
    """One layer's random experts. `int4` has w13 and w2 for the reference, and `panels` has them for the kernels."""

    def __init__(self, shape, dtype, device, local=None):
        """`local` is the number of experts on this rank, if that is not all of them."""
        self.shape = shape
        self.dtype = dtype
        self.device = device
        num_experts = local or shape.experts
        w13 = self._random_int4(num_experts, 2 * shape.intermediate, shape.hidden)
        w2 = self._random_int4(num_experts, shape.hidden, shape.intermediate)
        self.int4 = (w13, w2)
        self.panels = (to_panels(w13, gated=True), to_panels(w2))

    def _random_int4(self, num_experts, rows, columns):
        """The scales keep a product about as large as its inputs."""
        packed = torch.randint(256, (num_experts, rows, columns // 2), dtype=torch.uint8, device=self.device)
        scales = torch.randn(num_experts, rows, columns // self.shape.group_size, device=self.device)
        scales /= 4 * columns**0.5
        return Int4(packed.view(torch.int32), scales.to(self.dtype))


class ExpertsCase:
    """A batch, whose last `padding` tokens are padding.

    `fill` draws new inputs into the same tensors, as a step does before a graph is replayed.
    """

    def __init__(self, weights, tokens, tiling, expert_map=None, padding=0):
        self.weights = weights
        self.tiling = tiling
        self.expert_map = expert_map
        self.padding = padding
        shape = weights.shape
        self.x = torch.empty(tokens, shape.hidden, dtype=weights.dtype, device=weights.device)
        self.topk_weights = self.x.new_empty(tokens, shape.topk, dtype=torch.float32)
        self.topk_ids = self.x.new_empty(tokens, shape.topk, dtype=torch.int32)
        self.out = torch.empty_like(self.x)
        self.activated = self.x.new_empty(tokens * shape.topk, shape.intermediate)
        self.expert_outputs = self.x.new_empty(tokens * shape.topk, shape.hidden)

    def fill(self):
        shape = self.weights.shape
        scores = torch.rand(len(self.x), shape.experts, device=self.x.device)
        idle_expert = torch.randint(shape.experts, ()).item()
        scores[:, idle_expert] = -1  # No token chooses it.
        chosen = scores.topk(shape.topk)
        self.topk_weights[:] = chosen.values
        self.topk_ids[:] = chosen.indices

        self.x.normal_()
        self.x[:, 0] *= 8  # An outlier, as real activations have.

        # NaN shows if a kernel reads padding, or reads what it has not written.
        first_padding = len(self.x) - self.padding
        self.x[first_padding:] = torch.nan
        self.topk_ids[first_padding:] = -1
        for tensor in (self.out, self.activated, self.expert_outputs):
            tensor.fill_(torch.nan)

    def launch(self):
        w13, w2 = self.weights.panels
        cuda.experts(
            self.x,
            self.topk_weights,
            self.topk_ids,
            w13,
            w2,
            self.expert_map,
            self.tiling,
            self.out,
            self.activated,
            self.expert_outputs,
        )

    def expected(self):
        w13, w2 = self.weights.int4
        return reference.experts(self.x.nan_to_num(), self.topk_weights, self.topk_ids, w13, w2, self.expert_map)

    def check(self):
        assert_close(self.out, self.expected(), TENSOR_CORES)


def random_experts(seed, device, tiling):
    """A small case whose sizes seldom fill a tile. About half of them have one expert on another rank."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    group_size = (32, 64, 128)[seed % 3]
    dtype = (torch.bfloat16, torch.float16)[seed % 2]
    shape = ExpertShape(
        hidden=group_size * rng.randint(1, 416 // group_size),
        intermediate=group_size * rng.randint(1, 160 // group_size),
        experts=rng.randint(5, 7),
        topk=rng.randint(2, 4),
        group_size=group_size,
    )
    num_local_experts = None
    expert_map = None
    if rng.random() < 0.5:
        num_local_experts = shape.experts - 1
        expert_map = (torch.randperm(shape.experts) - 1).to(device, torch.int32)
    tokens = rng.randint(2, 3) if tiling.block == 1 else rng.randint(3, 3 * tiling.block)
    weights = Weights(shape, dtype, device, num_local_experts)
    return ExpertsCase(weights, tokens, tiling, expert_map, padding=rng.randint(0, 1))
