"""The CPU runner's operations that no engine test reaches, or reaches only loosely."""

import pytest
import torch
from transformers.activations import ACT2FN

from engine_ext.cpu.operations.register import define_operations

define_operations()
ops = torch.ops._C


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_sampling_follows_the_softmax_and_the_seed():
    draws = 4000
    probabilities = torch.tensor([0.5, 0.0, 0.3, 0.2])
    logits = (2 * probabilities.log()).repeat(draws, 1)

    def sample(temperature, seed):
        return ops.gumbel_sample_cpu(
            logits,
            rows=torch.zeros(draws).long(),
            temperatures=torch.tensor([temperature]),
            seeds=torch.tensor([seed]),
            positions=torch.arange(draws),
            apply_temperature=True,
            is_drafting=False,
            use_fp64=False,
        )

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
def test_logits_follow_the_allowed_tokens_the_bias_and_the_minimum_length(allowed, position, restore, expected):
    logits = torch.arange(4.0)[None]
    ops.apply_logit_bias_cpu(
        logits,
        rows=ints(0),
        positions=ints(position),
        num_allowed=ints(len(allowed)),
        allowed_ids=ints(*allowed)[None],
        num_biases=ints(1),
        bias_ids=ints(1)[None],
        biases=torch.tensor([[10.0]]),
        min_lens=ints(5),
        num_stops=ints(1),
        may_restore_stops=ints(restore),
        stop_ids=ints(2)[None],
        check_all_masked=True,
    )
    assert logits[0].tolist() == expected


def test_mrope_takes_the_prompts_positions_then_counts_on():
    positions = torch.zeros(2, 4).long()
    ops.prepare_mrope_positions_cpu(
        positions,
        prefill_positions=torch.arange(100, 132).int().view(4, 8),
        deltas=ints(-2, 0),
        rows=ints(1, 0),
        query_start_loc=ints(0, 2, 3),
        prefill_lens=ints(4, 8),
        num_computed=ints(6, 3),
    )
    assert positions[:, :3].tolist() == [[119, 120, 4], [127, 128, 4]]


@pytest.mark.parametrize(
    ("ours", "theirs"), [("gelu_new", "gelu_new"), ("gelu_fast", "gelu_fast"), ("gelu_quick", "quick_gelu")]
)
def test_activation_matches_transformers(ours, theirs):
    x = torch.linspace(-4, 4, 50)
    out = torch.empty(50)
    getattr(ops, ours)(out, x)
    torch.testing.assert_close(out, ACT2FN[theirs](x))
