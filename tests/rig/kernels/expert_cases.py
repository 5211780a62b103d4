"""Seeded work for the Triton experts, on any device. It needs only torch and Triton."""

import random
from typing import NamedTuple

import torch

from quant_methods.kernels.experts import cuda, reference
from quant_methods.kernels.experts.form import SWIGLU, Activation, Biases
from quant_methods.kernels.int4 import Int4
from quant_methods.kernels.linear.cuda_int4 import to_panels

from rig.tolerances import TENSOR_CORES, assert_close

# Each kind that a model has, with whether it has biases. The limits are low enough to matter.
FORMS = {
    "clamped": (Activation(limit=0.5), False),
    "gpt-oss": (Activation(is_interleaved=True, limit=0.5, slope=1.702, up_offset=1.0), True),
    "step": (Activation(limit=0.5, limits_the_result=True), False),
    "gelu": (Activation("gelu"), True),
    "gemma": (Activation("gelu_tanh"), False),
    "nemotron": (Activation("relu2", is_gated=False), False),
    "no gate": (Activation("gelu", is_gated=False), True),
}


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

    def __init__(self, shape, dtype, device, local=None, activation=SWIGLU, has_biases=False):
        """`local` is the number of experts on this rank, if that is not all of them."""
        self.shape = shape
        self.dtype = dtype
        self.device = device
        num_experts = local or shape.experts
        w13_rows = (2 if activation.is_gated else 1) * shape.intermediate
        w13 = self._random_int4(num_experts, w13_rows, shape.hidden)
        w2 = self._random_int4(num_experts, shape.hidden, shape.intermediate)
        self.int4 = (w13, w2)
        row_order = cuda.w13_row_order(w13_rows, activation, device)
        self.panels = (to_panels(w13, row_order), to_panels(w2))
        self.activation = activation
        self.biases = self.panel_biases = None
        if has_biases:
            self.biases = Biases(
                *(torch.randn(num_experts, n, device=device).to(dtype) for n in (w13_rows, shape.hidden))
            )
            self.panel_biases = self.biases._replace(w13=self.biases.w13[:, row_order])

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
            self.weights.activation,
            self.weights.panel_biases,
        )

    def expected(self):
        w13, w2 = self.weights.int4
        layer = (w13, w2, self.expert_map, self.weights.activation, self.weights.biases)
        return reference.experts(self.x.nan_to_num(), self.topk_weights, self.topk_ids, *layer)

    def check(self):
        assert_close(self.out, self.expected(), TENSOR_CORES)


def random_experts(seed, device, tiling, form=(SWIGLU, False)):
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
    weights = Weights(shape, dtype, device, num_local_experts, *form)
    return ExpertsCase(weights, tokens, tiling, expert_map, padding=rng.randint(0, 1))
