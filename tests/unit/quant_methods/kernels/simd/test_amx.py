import numpy as np
import pytest
import torch

from quant_methods.kernels.int4 import dequantize, quantize
from quant_methods.kernels.linear import cpu_amx
from quant_methods.kernels.linear.cpu_int4 import to_panels
from quant_methods.kernels.simd import amx

from rig.tolerances import assert_close

pytestmark = pytest.mark.skipif(not amx.USABLE, reason="needs AMX")


@pytest.mark.parametrize("group_size", [None, 32, 128])
@pytest.mark.parametrize("counts", [[1], [32, 32], [0, 31, 1, 0, 33, 70, 0]])
def test_each_row_is_its_own_product_and_no_other_row_is_written(counts, group_size):
    torch.manual_seed(0)
    x, weight = torch.randn(40, 256).bfloat16(), torch.randn(len(counts), 160, 256).bfloat16()
    starts, rows = np.cumsum([0, *counts]), torch.randint(40, (sum(counts) + 3,)).numpy()
    if group_size:
        int4 = quantize(weight, group_size)
        product, parts, weight = cpu_amx.int4_linear, to_panels(int4), dequantize(int4).bfloat16()
    else:
        product, parts = cpu_amx.bf16_linear, [weight]
    # The spare rows of a block then hold NaN.
    product(
        torch.full_like(x, torch.nan), rows, np.append(0 * starts[1:], len(rows)), *parts, torch.empty(len(rows), 160)
    )
    product(x, rows, starts, *parts, out := torch.zeros(len(rows), 160))
    matrices = weight.double().repeat_interleave(torch.tensor(counts), 0)
    assert_close(out[:-3], torch.einsum("rk,rck->rc", x[rows[:-3]].double(), matrices).float())
    assert not out[-3:].any()
