import pytest
import torch

from quant_methods.offline.compression.descent import descend
from quant_methods.offline.compression.gptq import gptq_round


def row_losses(matrices, hessians, codes, scales):
    errors = matrices.double() - codes * scales.repeat_interleave(codes.shape[2] // scales.shape[2], -1).double()
    return (errors @ hessians.double() * errors).sum(-1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("group_size", [32, 128])
def test_descent_lowers_gptqs_loss_and_raises_no_rows(group_size, dtype):
    torch.manual_seed(0)
    factors = torch.randn(3, 128, 128) * torch.logspace(0, -1.5, 128)
    hessians = factors @ factors.mT + 3 * torch.eye(128)
    matrices = torch.randn(3, 48, 128)
    matrices[0, 0] = 0
    start = gptq_round(matrices, hessians, group_size, dtype)

    codes, scales = descend(matrices, hessians, *start)

    assert set(codes.unique().tolist()) == set(range(-8, 8))
    assert (scales.shape, scales.dtype) == (start[1].shape, dtype)
    before = row_losses(matrices, hessians, *start)
    after = row_losses(matrices, hessians, codes, scales)
    assert (after <= before * (1 + 1e-6)).all()
    assert after.sum() < 0.98 * before.sum()
