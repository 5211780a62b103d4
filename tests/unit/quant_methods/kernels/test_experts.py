import random

import pytest
import torch

from quant_methods.kernels.experts import cpu, reference
from quant_methods.kernels.int4 import quantize
from quant_methods.kernels.linear.cpu_int4 import to_panels
from quant_methods.kernels.simd import amx

from rig.tolerances import TENSOR_CORES, assert_close


def case(seed, dtype, tokens, group_size):
    """The kernel's result and the reference's. Of six experts, one gets no token; every third seed has a map."""
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    hidden, intermediate = (rng.randint(1, 3) * (group_size or 8) for _ in range(2))
    expert_map = torch.tensor([-1, 2, 0, -1, 1, 3]) if seed % 3 == 0 else None
    local = 6 if expert_map is None else 4
    weights = [
        (torch.randn(local, *shape) / 16).to(dtype) for shape in ((2 * intermediate, hidden), (hidden, intermediate))
    ]
    x = torch.randn(tokens, hidden).to(dtype)
    x[:, 0] *= 20  # An outlier, as real activations have.
    topk_weights, topk_ids = torch.rand(tokens, 5).topk(3)
    topk_ids[0, 0] = -1
    plain = [quantize(weight, group_size) for weight in weights] if group_size else weights
    ours = map(to_panels, plain) if group_size else weights
    routes = (x, topk_weights, topk_ids)
    return cpu.experts(*routes, *ours, expert_map), reference.experts(*routes, *plain, expert_map)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("group_size", [None, 32, 64, 128])
@pytest.mark.parametrize(("seed", "tokens"), list(enumerate([4, 1, 2, 7, 33, 600])))
def test_experts_match_the_reference(seed, dtype, tokens, group_size):
    rounds_weights = amx.USABLE and dtype == torch.bfloat16 and group_size and tokens > 7
    assert_close(*case(seed, dtype, tokens, group_size), slack=TENSOR_CORES if rounds_weights else 1)


def test_tokens_with_no_expert_on_this_rank_get_zeros():
    w13, w2, x = torch.ones(1, 16, 8), torch.ones(1, 8, 8), torch.ones(2, 8)
    assert not cpu.experts(x, torch.ones(2, 1), torch.zeros(2, 1).int(), w13, w2, torch.tensor([-1, 0])).any()


def test_nan_in_a_token_is_not_hidden_and_stays_in_its_row():
    weights = [to_panels(quantize(torch.ones(1, rows, 32).bfloat16(), 32)) for rows in (64, 32)]
    x = torch.ones(2, 32).bfloat16()
    x[0, 3] = torch.nan
    out = cpu.experts(x, torch.ones(2, 1), torch.zeros(2, 1).int(), *weights)
    assert out.isnan().all(-1).tolist() == [True, False]
