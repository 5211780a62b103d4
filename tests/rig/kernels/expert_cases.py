"""Small seeded cases of the experts, in each of their forms."""

import random

import torch

from engine_ext.tuning.cases.experts import ExpertsCase, ExpertShape, Weights
from quant_methods.kernels.experts.form import SWIGLU, Activation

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


def in_bytes(x):
    """A product's input as the CPU's INT4 kernel rounds it for a BF16 model."""
    spans = x.float().unflatten(-1, (-1, 32))
    scales = spans.abs().amax(-1, keepdim=True) / 127
    return ((spans * scales.reciprocal()).round() * scales).flatten(-2).double()


def random_experts(seed, device, tiling, form=(SWIGLU, False)):
    """A small case whose sizes seldom fill a tile. About half of them have one expert on another rank."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    group_size = (32, 64, 128)[seed % 3]
    dtype = (torch.bfloat16, torch.float16)[seed % 2]
    activation, has_biases = form
    shape = ExpertShape(
        hidden=group_size * rng.randint(1, 416 // group_size),
        intermediate=group_size * rng.randint(1, 160 // group_size),
        experts=rng.randint(5, 7),
        topk=rng.randint(2, 4),
        group_size=group_size,
        activation=activation,
        has_biases=has_biases,
    )
    num_local_experts = None
    expert_map = None
    if rng.random() < 0.5:
        num_local_experts = shape.experts - 1
        expert_map = (torch.randperm(shape.experts) - 1).to(device, torch.int32)
    tokens = rng.randint(2, 3) if tiling.block == 1 else rng.randint(3, 3 * tiling.block)
    weights = Weights(shape, dtype, device, num_local_experts)
    return ExpertsCase(weights, tokens, tiling, expert_map, padding=rng.randint(0, 1))
