import pytest
import torch

from engine_ext.cpu.kernels.norm import cpu as norm
from engine_ext.cpu.kernels.norm import reference as norm_reference
from engine_ext.cpu.kernels.rope import cpu as rope
from engine_ext.cpu.kernels.rope import reference as rope_reference
from engine_ext.tuning.cases.tolerances import assert_close

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@pytest.mark.parametrize("shape", [(1, 8), (5, 200), (3, 4, 64)])
def test_norm_matches_the_reference(dtype, shape):
    torch.manual_seed(0)
    *leading, width = shape
    x = torch.randn(*leading, 2 * width).to(dtype)[..., :width]  # A slice, so that it is not contiguous.
    weight = torch.randn(width).to(dtype)
    assert_close(norm.rms_norm(x, weight, 0.1), norm_reference.rms_norm(x, weight, 0.1))


@pytest.mark.parametrize(("head_size", "rotary_dim"), [(64, 64), (80, 32)])
def test_rope_matches_the_reference(dtype, head_size, rotary_dim):
    torch.manual_seed(0)
    x = torch.randn(7, 5 * head_size).to(dtype)[:, : 3 * head_size]  # As a query is a slice of a fused projection.
    cos_sin = torch.randn(50, rotary_dim).to(dtype)
    positions = torch.randint(50, (7,))
    found = rope.rotate(x, positions, cos_sin, head_size)
    assert_close(found, rope_reference.rotate(x, positions, cos_sin, head_size))
