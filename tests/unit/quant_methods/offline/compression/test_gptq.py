import pytest
import torch

from quant_methods.offline.calibration.experts import in_chunks
from quant_methods.offline.compression.gptq import gptq_round
from quant_methods.offline.compression.hessian import Damping, estimate_hessian

from rig.models.checkpoints import round_to_int4


def hessian_of(inputs, router_weights, prior, damping):
    chunks = in_chunks(torch.arange(len(inputs)), router_weights)
    return estimate_hessian(inputs.__getitem__, chunks, prior, Damping(damping))


def random_problem(columns=128):
    """Three matrices, and Hessians of inputs that are strongly correlated."""
    torch.manual_seed(0)
    factors = torch.randn(3, columns, columns) * torch.logspace(0, -1.5, columns)
    matrices = torch.randn(3, 48, columns)
    return matrices, factors @ factors.mT + 0.1 * torch.eye(columns)


def loss(errors, hessians):
    return (errors @ hessians * errors).sum((1, 2))


@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_codes_fit_the_format_and_lose_far_less_than_plain_rounding(group_size):
    matrices, hessians = random_problem()
    codes, scales = gptq_round(matrices, hessians, group_size, torch.bfloat16)
    assert set(codes.unique().tolist()) == set(range(-8, 8))
    assert (scales.shape, scales.dtype) == ((3, 48, 128 // group_size), torch.bfloat16)
    gptq_loss = loss(codes * scales.repeat_interleave(group_size, -1) - matrices, hessians)
    plain_loss = loss(round_to_int4(matrices, group_size) - matrices, hessians)
    assert (gptq_loss < 0.4 * plain_loss).all()


def test_each_code_is_the_nearest_once_earlier_errors_are_compensated():
    """This is the definition: with some columns fixed, the others move to their least-squares optimum."""
    matrices, hessians = random_problem(64)
    # With a falling diagonal, the columns are rounded in their stored order.
    hessians = hessians + torch.diag_embed(torch.linspace(99, 90, 64) - hessians.diagonal(dim1=1, dim2=2))
    codes, scales = gptq_round(matrices, hessians, 32, torch.bfloat16)
    steps = scales.repeat_interleave(32, -1).double()
    hessians = hessians.double()
    errors = matrices - codes * steps
    for column in range(64):
        fixed = slice(None, column)
        free = slice(column, None)
        moves = errors[..., fixed] @ hessians[:, fixed, free] @ torch.linalg.inv(hessians[:, free, free])
        wanted = ((matrices[..., column] + moves[..., 0]) / steps[..., column]).clamp(-8, 7)
        assert (wanted - codes[..., column]).abs().max() < 0.501


def test_expert_without_tokens_does_no_worse_than_plain_rounding():
    matrices, _ = random_problem()
    matrices[0, 0] = 0
    hessian = hessian_of(torch.empty(0, 128), torch.empty(0), prior=torch.eye(128), damping=0.3)
    codes, scales = gptq_round(matrices, hessian.expand(3, -1, -1), 32, torch.bfloat16)
    gptq_errors = codes * scales.repeat_interleave(32, -1) - matrices
    plain_errors = round_to_int4(matrices, 32) - matrices
    assert (gptq_errors.square().sum(-1) <= plain_errors.square().sum(-1) * 1.0001).all()


def test_hessian_follows_the_router_and_leans_on_the_prior_with_few_tokens():
    inputs = torch.eye(2).repeat(5000, 1)
    router_weights = torch.tensor([0.9, 0.1]).repeat(5000)
    of_many = hessian_of(inputs, router_weights, prior=torch.eye(2), damping=0)
    of_one = hessian_of(inputs[:1], router_weights[:1], prior=torch.eye(2), damping=0)
    assert of_many.diagonal().tolist() == pytest.approx([1.8, 0.2], abs=1e-3)
    assert of_one.diagonal().tolist() == pytest.approx([4 / 3, 2 / 3])
