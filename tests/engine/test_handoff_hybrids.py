"""Recurrent states cross the pools, over real NIXL."""

import pytest
import torch

from rig.engines import chosen_logprobs, on_the_cpu, slow
from rig.models.checkpoints import Reference, random_tokens
from rig.pools import answer, change_a_state, decode, is_empty, pair
from rig.tolerances import distance

pytestmark = on_the_cpu
TEXT = {"language_model_only": True, "max_model_len": 512}
KEEP = {"experts": "keep"}
# A float32 state, and a BF16 cache in both pools, leave only the noise of BF16's arithmetic.
EXACT = TEXT | {"kv_cache_dtype": "bfloat16", "mamba_ssm_cache_dtype": "float32"}
REFUSED = "snug_violations:handoff"


def assert_is_transformers_answer(model, prompt, result, cache_scales=None):
    """The yardstick is that of `assert_agrees`."""
    tokens = [*prompt, *result.token_ids]
    exact, narrow = (Reference(model.twin, d).logprobs(tokens, cache_scales) for d in (torch.float32, torch.bfloat16))
    found = chosen_logprobs(result.token_ids, result.logprobs)
    assert distance(found, exact[-len(found) :]) < 2.5 * distance(narrow, exact)


def assert_hands_over(prefiller, traffic, model, prompt, cache_scales=None):
    name = str(len(prompt))
    stats = decode(traffic, name, prompt, prefiller.prefill(prompt), tokens=40).prefill_stats
    result = traffic.finish()[name]
    assert stats.num_computed_tokens == 1  # The last token of the prompt, from the state before it.
    assert_is_transformers_answer(model, prompt, result, cache_scales)
    assert not traffic.scheduler.guard_counts[REFUSED]
    return stats


@pytest.mark.parametrize("name", ["Qwen3.5", *slow("Qwen3-Next", "Nemotron 3")])
def test_state_arrives_and_a_changed_one_is_stopped(prefiller, recent, name):
    model = recent(name)
    with pair(prefiller, model.path, KEEP, prefill=TEXT, **TEXT) as traffic:
        first = random_tokens(0, 200)
        assert_hands_over(prefiller, traffic, model, first, (1, 1))
        assert_hands_over(prefiller, traffic, model, first[:150] + random_tokens(1, 43), (1, 1))
        assert_hands_over(prefiller, traffic, model, random_tokens(2, 2), (1, 1))

        for count, byte in enumerate((0, -1), 1):  # In the convolution's state, and in the recurrence's.
            prompt = random_tokens(10 + count, 100)
            parameters = prefiller.prefill(prompt)
            prefiller.call(change_a_state, parameters, byte)
            result = answer(traffic, prompt, parameters, tokens=40)
            assert traffic.scheduler.guard_counts[REFUSED] == count
            assert_is_transformers_answer(model, prompt, result, (1, 1))  # It was computed again.
        assert prefiller.call(is_empty)
        assert not traffic.has_leaked()


@pytest.mark.slow
@pytest.mark.parametrize(
    "both", [{"enable_prefix_caching": False}, pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.two_ranks)]
)
def test_state_arrives_without_a_prefix_cache_and_on_two_ranks(prefiller, recent, both):
    model = recent("Qwen3-Next")
    prefill = EXACT | both | {"options": {"decode_cache": "bfloat16"}}
    with pair(prefiller, model.path, KEEP, prefill=prefill, **EXACT | both) as traffic:
        assert_hands_over(prefiller, traffic, model, random_tokens(0, 200))


@pytest.mark.slow
def test_pools_whose_states_differ_in_form_are_refused(prefiller, recent, errors):
    model = recent("Qwen3-Next")
    with pair(prefiller, model.path, prefill=TEXT | {"mamba_ssm_cache_dtype": "float32"}, **TEXT) as traffic:
        prompt = random_tokens(0, 100)
        result = answer(traffic, prompt, prefiller.prefill(prompt))
    assert result.finish_reason == "error"
    assert "keeps its recurrent states in another form" in errors[0].message
