import math

import pytest
import torch

from engine_ext.tuning.cases.tolerances import assert_close
from quant_methods.kernels.linear import cpu, cpu_fp8, cpu_mxfp4, reference
from quant_methods.offline.checkpoint.fp4 import dequantize_fp4

from rig.tolerances import DTYPES


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "width", "depth"),
    [(1, 1, 8), (2, 50, 64), (3, 97, 200), (9, 48, 24), (5, 7, 13), (1, 8, 32), (200, 72, 96), (37, 64, 96)],
)
def test_linear_matches_the_reference(dtype, rows, width, depth):
    torch.manual_seed(rows)
    wide_x = torch.randn(rows, 2 * depth).to(dtype)  # Neither half of it is contiguous.
    weight = torch.randn(width, depth).to(dtype)
    bias = torch.randn(width).to(dtype)

    x = wide_x[:, depth:]
    assert_close(cpu.linear(x, weight), reference.linear(x, weight))
    batched_x = wide_x[None, :, :depth]
    assert_close(cpu.linear(batched_x, weight, bias), reference.linear(batched_x, weight, bias))


def test_no_rows_give_no_rows():
    assert cpu.linear(torch.empty(0, 16), torch.ones(4, 16)).shape == (0, 4)


@pytest.mark.parametrize(("scale_width", "scale_depth"), [(128, 128), (1, 200), (64, 64)])
@pytest.mark.parametrize("rows", [1, 7])
def test_fp8_weights_match_float64_with_scale_blocks_cut_short(scale_width, scale_depth, rows):
    torch.manual_seed(0)
    width = 150
    depth = 200
    codes = torch.randn(1, width, depth).to(torch.float8_e4m3fn)
    x = torch.randn(rows, depth)
    scales = torch.rand(1, math.ceil(width / scale_width), math.ceil(depth / scale_depth))

    found = cpu_fp8.linear(x, cpu_fp8.Fp8(codes, scales, (scale_width, scale_depth)))

    weight_scales = scales[0].repeat_interleave(scale_width, 0).repeat_interleave(scale_depth, 1)[:width, :depth]
    weight = codes[0].double() * weight_scales
    assert_close(found, (x.double() @ weight.T).float())


def test_mxfp4_weights_match_float64():
    torch.manual_seed(0)
    codes = torch.randint(256, (2, 50, 32), dtype=torch.uint8)
    scales = torch.randint(120, 130, (2, 50, 2), dtype=torch.uint8)
    x = torch.randn(4, 64)
    x_rows = torch.tensor([3, 0, 1, 1, 2])
    found = torch.empty(5, 50)

    cpu_mxfp4.grouped_linear(x, x_rows, torch.tensor([0, 2, 5]), cpu_mxfp4.Mxfp4(codes, scales), found)

    first, second = (dequantize_fp4(*matrix).double() for matrix in zip(codes, scales, strict=True))
    rows = x[x_rows].double()
    assert_close(found, torch.cat([rows[:2] @ first.T, rows[2:] @ second.T]).float())
