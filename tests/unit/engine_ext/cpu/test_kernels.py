import pytest
import torch

from engine_ext.cpu.kernels.norm import cpu as norm
from engine_ext.cpu.kernels.norm import reference as norm_reference
from engine_ext.cpu.kernels.rope import cpu as rope
from engine_ext.cpu.kernels.rope import reference as rope_reference
from engine_ext.cpu.kernels.routing import cpu as routing
from engine_ext.cpu.kernels.routing import reference as routing_reference
from engine_ext.tuning.cases.tolerances import assert_close

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@pytest.mark.parametrize("shape", [(1, 8), (5, 200), (3, 4, 64), (70, 256)])
def test_norm_matches_the_reference(dtype, shape):
    torch.manual_seed(0)
    *leading, width = shape
    x = torch.randn(*leading, 2 * width).to(dtype)[..., :width]  # A slice, so that it is not contiguous.
    weight = torch.randn(width).to(dtype)
    assert_close(norm.rms_norm(x, weight, 0.1), norm_reference.rms_norm(x, weight, 0.1))


@pytest.mark.parametrize(("num_tokens", "head_size", "rotary_dim"), [(7, 64, 64), (7, 80, 32), (90, 80, 32)])
def test_rope_matches_the_reference(dtype, num_tokens, head_size, rotary_dim):
    torch.manual_seed(0)
    x = torch.randn(num_tokens, 5 * head_size).to(dtype)[:, : 3 * head_size]  # A query is a slice of a projection.
    cos_sin = torch.randn(50, rotary_dim).to(dtype)
    positions = torch.randint(50, (num_tokens,))
    found = rope.rotate(x, positions, cos_sin, head_size)
    assert_close(found, rope_reference.rotate(x, positions, cos_sin, head_size))


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(("num_experts", "top_k"), [(4, 4), (5, 1), (128, 8)])
def test_routing_matches_the_reference_in_ties_too(dtype, num_experts, top_k, renormalize):
    torch.manual_seed(0)
    logits = (4 * torch.randn(9, num_experts)).round().to(dtype) + 100
    weights, ids = routing.softmax_topk(logits, top_k, renormalize)
    expected_weights, expected_ids = routing_reference.softmax_topk(logits, top_k, renormalize)
    assert torch.equal(ids, expected_ids)
    assert_close(weights, expected_weights)


def test_routing_of_nan_gives_distinct_experts_and_does_not_hide_it(dtype):
    weights, ids = routing.softmax_topk(torch.full((1, 6), torch.nan, dtype=dtype), 3, True)
    assert ids.tolist() == [[0, 1, 2]]
    assert weights.isnan().all()
