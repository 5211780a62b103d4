import pytest
import torch

from quant_methods.kernels.linear import cpu, cpu_fp8, reference

from rig.tolerances import DTYPES, assert_close


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "width", "depth"),
    [(1, 1, 8), (2, 50, 64), (3, 97, 200), (9, 48, 24), (5, 7, 13), (1, 8, 32), (200, 72, 96), (37, 64, 96)],
)
def test_linear_matches_the_reference(dtype, rows, width, depth):
    torch.manual_seed(rows)
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((rows, 2 * depth), (width, depth), width))
    assert_close(cpu.linear(x[:, depth:], weight), reference.linear(x[:, depth:], weight))
    assert_close(cpu.linear(x[None, :, :depth], weight, bias), reference.linear(x[None, :, :depth], weight, bias))


def test_no_rows_give_no_rows():
    assert cpu.linear(torch.empty(0, 16), torch.ones(4, 16)).shape == (0, 4)


@pytest.mark.parametrize("block", [(128, 128), (1, 200), (64, 64)])
@pytest.mark.parametrize("tokens", [1, 7])
def test_fp8_weights_match_float64_with_blocks_cut_short(block, tokens):
    torch.manual_seed(0)
    codes, x = torch.randn(1, 150, 200).to(torch.float8_e4m3fn), torch.randn(tokens, 200)
    scales = torch.rand(1, -(-150 // block[0]), -(-200 // block[1]))
    weight = codes[0].double() * scales[0].repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:150, :200]
    assert_close(cpu_fp8.linear(x, cpu_fp8.Fp8(codes, scales, block)), (x.double() @ weight.T).float())
