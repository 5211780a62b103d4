"""What no engine test reaches, or reaches only loosely."""

import pytest
import torch
from transformers.activations import ACT2FN

from engine_ext.cpu.operations import batch as batch_operations  # noqa: F401  (importing defines them)
from engine_ext.cpu.operations import sampling as sampling_operations  # noqa: F401  (importing defines them)

ops = torch.ops._C


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_sampling_follows_the_softmax_and_the_seed():
    draws, probabilities = 4000, torch.tensor([0.5, 0.0, 0.3, 0.2])
    logits = (2 * probabilities.log()).repeat(draws, 1)

    def sample(temperature, seed):
        options = (torch.zeros(draws).long(), torch.tensor([temperature]), torch.tensor([seed]), torch.arange(draws))
        return ops.gumbel_sample_cpu(logits, *options, True, False, False)

    torch.testing.assert_close(sample(2.0, -1).bincount() / draws, probabilities, atol=0.025, rtol=0)
    assert torch.equal(sample(2.0, 7), sample(2.0, 7))
    assert not torch.equal(sample(2.0, 7), sample(2.0, 8))
    assert not sample(0.0, 7).any()


@pytest.mark.parametrize(
    ("allowed", "position", "restore", "expected"),
    [
        ((), 5, False, [0, 11, 2, 3]),
        ((), 3, False, [0, 11, -torch.inf, 3]),
        ((1, 2), 3, True, [-torch.inf, 11, -torch.inf, -torch.inf]),
        ((2,), 3, False, [-torch.inf] * 4),
        ((2,), 3, True, [-torch.inf, -torch.inf, 2, -torch.inf]),
    ],
)
def test_allowed_tokens_bias_and_minimum_length(allowed, position, restore, expected):
    logits = torch.arange(4.0)[None]
    allow, bias = (ints(len(allowed)), ints(*allowed)[None]), (ints(1), ints(1)[None], torch.tensor([[10.0]]))
    stop = (ints(5), ints(1), ints(restore), ints(2)[None])
    ops.apply_logit_bias_cpu(logits, ints(0), ints(position), *allow, *bias, *stop, True)
    assert logits[0].tolist() == expected


def test_mrope_takes_the_prompts_positions_then_counts_on():
    positions, prompt = torch.zeros(2, 4).long(), torch.arange(100, 132).int().view(4, 8)
    ops.prepare_mrope_positions_cpu(positions, prompt, ints(-2, 0), ints(1, 0), ints(0, 2, 3), ints(4, 8), ints(6, 3))
    assert positions[:, :3].tolist() == [[119, 120, 4], [127, 128, 4]]


@pytest.mark.parametrize(("ours", "theirs"), [("gelu_new",) * 2, ("gelu_fast",) * 2, ("gelu_quick", "quick_gelu")])
def test_activation_matches_transformers(ours, theirs):
    x, out = torch.linspace(-4, 4, 50), torch.empty(50)
    getattr(ops, ours)(out, x)
    torch.testing.assert_close(out, ACT2FN[theirs](x))
