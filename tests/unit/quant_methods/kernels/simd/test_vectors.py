"""The kernels on other processors' instructions than this host's."""

import pytest

from quant_methods.kernels.simd.vectors import WIDE

from rig.processes import run_python

INT4 = """
import numpy as np, torch
from quant_methods.kernels.int4 import Int4, dequantize, quantize
from quant_methods.kernels.linear.cpu_int4 import grouped_linear, to_panels
from engine_ext.tuning.cases.tolerances import assert_close

torch.manual_seed(0)
x = torch.randint(-127, 128, (5, 128)).float()  # These are exact in bytes, given that each span has a 127.
x[:, ::32] = 127
x[0], x[1] = 127, -127
for dtype in (torch.bfloat16, torch.float32):
    packed, scales = quantize(torch.randn(1, 32, 128).to(dtype), 128)
    packed[0, 0] = -1  # Every code is 15, which with the first two rows gives the largest sums that there are.
    int4 = Int4(packed, scales)
    out = torch.empty(5, 32)
    grouped_linear(x, np.arange(5), np.array([0, 5]), to_panels(int4), out)
    assert_close(out, x @ dequantize(int4)[0].T)
"""
# It follows INT4, whose imports it uses. One request decodes, and the other has enough rows for the form of prefill.
ATTENTION = """
from attention_backends.kernels.batch import Batch
from attention_backends.kernels.gqa import cpu, reference

for size, group in ((72, 2), (96, 3)):  # Only the second is staged, since it is whole runs.
    cache = torch.randn(12, 2, 16, 2 * size).to(torch.float8_e4m3fn)
    query = torch.randn(42, 2 * group, size).bfloat16()
    batch = Batch(torch.tensor([0, 1, 42]).int(), torch.tensor([90, 90]).int(), torch.arange(12).int().view(2, 6))
    out = torch.empty_like(query)
    expected = torch.empty_like(query)
    cpu.attend(query, cache, batch, out, 0.2, window=70)
    reference.attend(query, cache, batch, expected, 0.2, window=70)
    assert_close(out, expected)
"""
AVX2 = "+avx,+avx2,+fma,+f16c"


@pytest.mark.parametrize(
    ("features", "code"),
    [("", INT4), (AVX2, INT4 + ATTENTION), (f"{AVX2},+evex512,+avx512f,+avx512bw,+avx512vl", INT4)],
    ids=["portable, as on Arm", "AVX2", "AVX-512 without VNNI"],
)
def test_kernels_are_right_with_fewer_instructions(tmp_path, features, code):
    if features and WIDE < 16:
        pytest.skip("needs AVX-512")
    run_python("-c", code, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES=features, NUMBA_CACHE_DIR=str(tmp_path))
