import pytest
import torch

from engine_ext.cpu.kernels.norm import cpu as norm
from engine_ext.cpu.kernels.norm import reference as norm_reference
from engine_ext.cpu.kernels.rope import cpu as rope
from engine_ext.cpu.kernels.rope import reference as rope_reference

from rig.tolerances import assert_close

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@pytest.mark.parametrize("shape", [(1, 8), (5, 200), (3, 4, 64)])
def test_norm_matches_the_reference(dtype, shape):
    torch.manual_seed(0)
    x, weight = torch.randn(*shape[:-1], 2 * shape[-1]).to(dtype)[..., : shape[-1]], torch.randn(shape[-1]).to(dtype)
    assert_close(norm.rms_norm(x, weight, 0.1), norm_reference.rms_norm(x, weight, 0.1))


@pytest.mark.parametrize(("head_size", "rotated"), [(64, 64), (80, 32)])
def test_rope_matches_the_reference(dtype, head_size, rotated):
    torch.manual_seed(0)
    x, cos_sin = torch.randn(7, 5 * head_size).to(dtype)[:, : 3 * head_size], torch.randn(50, rotated).to(dtype)
    arguments = (x, torch.randint(50, (7,)), cos_sin, head_size)
    assert_close(rope.rotate(*arguments), rope_reference.rotate(*arguments))
