import pytest
import torch

from quant_methods.kernels.linear import cpu, reference

from tolerances import DTYPES, assert_close


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "width", "depth"), [(1, 1, 8), (2, 50, 64), (3, 97, 200), (9, 48, 24), (5, 7, 13)])
def test_linear_matches_the_reference(dtype, rows, width, depth):
    torch.manual_seed(rows)
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((rows, 2 * depth), (width, depth), width))
    assert_close(cpu.linear(x[:, depth:], weight), reference.linear(x[:, depth:], weight))
    assert_close(cpu.linear(x[None, :, :depth], weight, bias), reference.linear(x[None, :, :depth], weight, bias))


def test_no_rows_give_no_rows():
    assert cpu.linear(torch.empty(0, 16), torch.ones(4, 16)).shape == (0, 4)
