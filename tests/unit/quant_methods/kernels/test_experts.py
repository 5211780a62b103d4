import random

import pytest
import torch

from engine_ext.tuning.cases.tolerances import TENSOR_CORES, assert_close
from quant_methods.kernels.experts import cpu, reference
from quant_methods.kernels.experts.form import Biases
from quant_methods.kernels.int4 import quantize
from quant_methods.kernels.linear.cpu_int4 import rounds_to_bytes, to_panels
from quant_methods.kernels.simd import amx

from rig.kernels.expert_cases import FORMS, in_bytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("group_size", [None, 32, 64, 128])
@pytest.mark.parametrize(("seed", "num_tokens"), list(enumerate([4, 1, 2, 7, 33, 600])))
def test_experts_match_the_reference(seed, dtype, num_tokens, group_size):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    hidden_size = rng.randint(1, 3) * (group_size or 8)
    intermediate_size = rng.randint(1, 3) * (group_size or 8)
    # There are six experts. With every third seed, two of them are on another rank.
    expert_map = torch.tensor([-1, 2, 0, -1, 1, 3]) if seed % 3 == 0 else None
    num_local_experts = 6 if expert_map is None else 4
    w13 = (torch.randn(num_local_experts, 2 * intermediate_size, hidden_size) / 16).to(dtype)
    w2 = (torch.randn(num_local_experts, hidden_size, intermediate_size) / 16).to(dtype)
    x = torch.randn(num_tokens, hidden_size).to(dtype)
    x[:, 0] *= 20  # An outlier, as real activations have.
    topk_weights, topk_ids = torch.rand(num_tokens, 5).topk(3)  # No token chooses the last expert.
    topk_ids[0, 0] = -1

    if group_size:
        w13 = quantize(w13, group_size)
        w2 = quantize(w2, group_size)
        found = cpu.experts(x, topk_weights, topk_ids, to_panels(w13), to_panels(w2), expert_map)
    else:
        found = cpu.experts(x, topk_weights, topk_ids, w13, w2, expert_map)

    rounded = in_bytes if group_size and rounds_to_bytes(dtype) else torch.Tensor.double
    expected = reference.experts(x, topk_weights, topk_ids, w13, w2, expert_map, rounded=rounded)
    amx_rounds_the_weights = amx.USABLE and dtype == torch.bfloat16 and group_size and num_tokens > 7
    assert_close(found, expected, slack=TENSOR_CORES if amx_rounds_the_weights else 1)


@pytest.mark.parametrize("form", FORMS)
def test_other_activations_and_biases_match_the_reference(form):
    torch.manual_seed(0)
    activation, has_biases = FORMS[form]
    w13 = torch.randn(3, 128 if activation.is_gated else 64, 32) / 4
    w2 = torch.randn(3, 32, 64) / 8
    biases = Biases(torch.randn(w13.shape[:2]), torch.randn(w2.shape[:2])) if has_biases else None
    batch = (torch.randn(9, 32), *torch.rand(9, 4).topk(2))
    layer = (w13, w2, torch.tensor([2, -1, 0, 1]), activation, biases)
    assert_close(cpu.experts(*batch, *layer), reference.experts(*batch, *layer))


def on_the_first_expert(x, w13, w2, expert_map=None):
    topk_weights = torch.ones(len(x), 1)
    topk_ids = torch.zeros(len(x), 1, dtype=torch.int32)
    return cpu.experts(x, topk_weights, topk_ids, w13, w2, expert_map)


def test_tokens_with_no_expert_on_this_rank_get_zeros():
    w13 = torch.ones(1, 16, 8)
    w2 = torch.ones(1, 8, 8)
    out = on_the_first_expert(torch.ones(2, 8), w13, w2, expert_map=torch.tensor([-1, 0]))
    assert not out.any()


def test_nan_in_a_token_is_not_hidden_and_stays_in_its_row():
    w13 = to_panels(quantize(torch.ones(1, 64, 32).bfloat16(), 32))
    w2 = to_panels(quantize(torch.ones(1, 32, 32).bfloat16(), 32))
    x = torch.ones(2, 32).bfloat16()
    x[0, 3] = torch.nan
    out = on_the_first_expert(x, w13, w2)
    assert out.isnan().all(-1).tolist() == [True, False]
