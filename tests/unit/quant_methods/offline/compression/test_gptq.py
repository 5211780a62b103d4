import pytest
import torch

from quant_methods.offline.calibration.experts import in_chunks
from quant_methods.offline.compression.experts import blended_moment
from quant_methods.offline.compression.gptq import compensated_codes

from rig.models.checkpoints import round_to_int4


def moment_of(rows, shares, prior, damping):
    return blended_moment(rows.__getitem__, in_chunks(torch.arange(len(rows)), shares), prior, damping)


def problem(columns=128):
    torch.manual_seed(0)
    mixing = torch.randn(3, columns, columns) * torch.logspace(0, -1.5, columns)
    return torch.randn(3, 48, columns), mixing @ mixing.mT + 0.1 * torch.eye(columns)


def loss(errors, moments):
    return (errors @ moments * errors).sum((1, 2))


@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_codes_fit_the_format_and_lose_far_less_than_plain_rounding(group_size):
    matrices, moments = problem()
    codes, scales = compensated_codes(matrices, moments, group_size, torch.bfloat16)
    assert set(codes.unique().tolist()) == set(range(-8, 8))
    assert (scales.shape, scales.dtype) == ((3, 48, 128 // group_size), torch.bfloat16)
    values = codes * scales.repeat_interleave(group_size, -1)
    assert (
        loss(values - matrices, moments) < 0.4 * loss(round_to_int4(matrices, group_size) - matrices, moments)
    ).all()


def test_each_code_is_the_nearest_once_earlier_errors_are_compensated():
    """Against the definition: with some columns fixed, the others move to their least-squares optimum."""
    matrices, moments = problem(64)
    moments = moments + torch.diag_embed(torch.linspace(99, 90, 64) - moments.diagonal(dim1=1, dim2=2))  # In order.
    codes, scales = compensated_codes(matrices, moments, 32, torch.bfloat16)
    steps, moments = scales.repeat_interleave(32, -1).double(), moments.double()
    errors = matrices - codes * steps
    for at in range(64):
        moves = errors[..., :at] @ moments[:, :at, at:] @ torch.linalg.inv(moments[:, at:, at:])
        wanted = ((matrices[..., at] + moves[..., 0]) / steps[..., at]).clamp(-8, 7)
        assert (wanted - codes[..., at]).abs().max() < 0.501


def test_expert_without_tokens_does_no_worse_than_plain_rounding():
    matrices, alike = problem()[0], torch.eye(128)
    matrices[0, 0] = 0
    moments = moment_of(torch.empty(0, 128), torch.empty(0), alike, 0.3).expand(3, -1, -1)
    codes, scales = compensated_codes(matrices, moments, 32, torch.bfloat16)
    errors = codes * scales.repeat_interleave(32, -1) - matrices, round_to_int4(matrices, 32) - matrices
    assert (errors[0].square().sum(-1) <= errors[1].square().sum(-1) * 1.0001).all()


def test_moment_follows_the_router_and_leans_on_the_prior_with_few_tokens():
    rows, shares, prior = torch.eye(2).repeat(5000, 1), torch.tensor([0.9, 0.1]).repeat(5000), torch.eye(2)
    assert moment_of(rows, shares, prior, 0).diagonal().tolist() == pytest.approx([1.8, 0.2], abs=1e-3)
    assert moment_of(rows[:1], shares[:1], prior, 0).diagonal().tolist() == pytest.approx([4 / 3, 2 / 3])
