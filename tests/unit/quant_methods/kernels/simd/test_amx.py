from functools import partial

import numpy as np
import pytest
import torch

from engine_ext.tuning.cases.tolerances import assert_close
from quant_methods.kernels.int4 import dequantize, quantize
from quant_methods.kernels.linear import cpu_amx
from quant_methods.kernels.linear.cpu_int4 import to_panels
from quant_methods.kernels.simd import amx

pytestmark = pytest.mark.skipif(not amx.USABLE, reason="needs AMX")

WIDTH = 160
DEPTH = 256
SPARE_ROWS = 3  # They belong to no matrix, as the assignments of another rank's experts do.


@pytest.mark.parametrize("group_size", [None, 32, 128])
@pytest.mark.parametrize("rows_per_matrix", [[1], [32, 32], [0, 31, 1, 0, 33, 70, 0]])
def test_each_row_is_its_own_product_and_no_other_row_is_written(rows_per_matrix, group_size):
    torch.manual_seed(0)
    x = torch.randn(40, DEPTH).bfloat16()
    weight = torch.randn(len(rows_per_matrix), WIDTH, DEPTH).bfloat16()
    num_rows = sum(rows_per_matrix)
    row_starts = np.cumsum([0, *rows_per_matrix])
    x_rows = torch.randint(len(x), (num_rows + SPARE_ROWS,)).numpy()
    if group_size:
        int4 = quantize(weight, group_size)
        panels = to_panels(int4)
        weight = dequantize(int4).bfloat16()
        product = partial(cpu_amx.int4_linear, packed=panels.packed, scales=panels.scales)
    else:
        product = partial(cpu_amx.bf16_linear, weight=weight)

    # A product of NaN goes first, so that the unfilled rows of an operand hold NaN in the scratch memory.
    all_in_last_matrix = np.array([0] * len(rows_per_matrix) + [len(x_rows)])
    product(torch.full_like(x, torch.nan), x_rows, all_in_last_matrix, out=torch.empty(len(x_rows), WIDTH))
    out = torch.zeros(len(x_rows), WIDTH)
    product(x, x_rows, row_starts, out=out)

    row_matrices = weight.double().repeat_interleave(torch.tensor(rows_per_matrix), 0)
    expected = torch.einsum("rk,rck->rc", x[x_rows[:num_rows]].double(), row_matrices)
    assert_close(out[:num_rows], expected.float())
    assert not out[num_rows:].any()
