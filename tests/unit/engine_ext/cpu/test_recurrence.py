"""The CPU's recurrence and its convolution, against their float64 references."""

import pytest
import torch

from engine_ext.cpu.kernels.recurrence import cpu, reference
from engine_ext.cpu.kernels.recurrence.sequences import Sequences
from engine_ext.tuning.cases.tolerances import assert_close

# A prefill from nothing, a step of decode, and a later chunk that is shorter than the convolution.
SEQUENCES = Sequences(
    torch.tensor([0, 37, 38, 40], dtype=torch.int32), torch.tensor([3, 1, 4]), torch.tensor([False, True, True])
)
NUM_TOKENS = 40


def states_of(*shape, dtype):
    """As in vLLM's cache, other bytes lie between the blocks. A fresh request's block may hold anything."""
    states = torch.randn(5, 2, *shape).to(dtype)[:, 0]
    states[3] = torch.nan
    return states


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_convolution_matches_the_reference(dtype):
    torch.manual_seed(0)
    x, weight, states = torch.randn(NUM_TOKENS, 24).to(dtype), torch.randn(24, 4), states_of(3, 24, dtype=dtype)
    expected_states = states.clone()
    assert_close(cpu.convolve(x, weight, states, SEQUENCES), reference.convolve(x, weight, expected_states, SEQUENCES))
    assert torch.equal(states, expected_states)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("has_delta_rule", "num_decays"), [(False, 1), (True, 1), (True, 32)])
def test_scan_matches_the_reference(dtype, has_delta_rule, num_decays):
    """Mamba 2, gated delta and KDA, in that order."""
    torch.manual_seed(0)
    query, key = torch.nn.functional.normalize(torch.randn(2, NUM_TOKENS, 2, 32), dim=-1)
    inputs = (
        query,
        key,
        torch.randn(NUM_TOKENS, 6, 5),
        torch.rand(NUM_TOKENS, 6, num_decays),
        torch.rand(NUM_TOKENS, 6),
    )
    states = states_of(6, 5, 32, dtype=dtype)
    expected_states = states.clone()
    expected = reference.scan(*inputs, expected_states, SEQUENCES, has_delta_rule)
    assert_close(cpu.scan(*inputs, states, SEQUENCES, has_delta_rule), expected)
    assert_close(states, expected_states)
    assert torch.equal(states[[0, 2]], expected_states[[0, 2]])
