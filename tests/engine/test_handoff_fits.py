"""Pools on two nodes each fit their own cache."""

import pytest
import torch

from rig.engines import chosen_logprobs, slow
from rig.models.checkpoints import Reference, random_tokens, save_tiny, skew_keys
from rig.pools import answer, change_a_byte, pair
from rig.tolerances import distance

PROMPT = random_tokens(0, 200)
KEEP = {"experts": "keep"}
WARNING = "A prefill pool has another fit"


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("skewed"), "biased", edit=skew_keys)


def assert_beats_an_unfitted_cache(prefiller, traffic, model, prompt):
    """Keys that were left in the other basis would be noise, and far worse than those of an unfitted cache."""
    result = answer(traffic, prompt, prefiller.prefill(prompt), 60)
    tokens = [*prompt, *result.token_ids]
    reference = Reference(model, torch.float32)
    exact = reference.logprobs(tokens)[-60:]
    error = distance(chosen_logprobs(result.token_ids, result.logprobs), exact)
    assert error < distance(reference.logprobs(tokens, (1.0, 1.0))[-60:], exact) / 2


@pytest.mark.parametrize(
    ("guard", "ranks"),
    [("abort", 1), *slow(("off", 1)), pytest.param("abort", 2, marks=[pytest.mark.slow, pytest.mark.two_ranks])],
)
def test_blocks_are_moved_from_one_fit_into_the_other(prefiller, skewed, log, guard, ranks):
    """Contexts of two lengths give two fits, which is what two nodes may do."""
    options = KEEP | {"guard": guard}
    with pair(prefiller, skewed, options, {"max_model_len": 300}, tensor_parallel_size=ranks) as traffic:
        assert_beats_an_unfitted_cache(prefiller, traffic, skewed, PROMPT)
        # The blocks that it shares with the first prompt are hits, and must not be moved again.
        assert_beats_an_unfitted_cache(prefiller, traffic, skewed, PROMPT[:100] + random_tokens(1, 90))
        if ranks == 1:  # With more, the workers log in other processes.
            assert log.text.count(WARNING) == 1
        if guard == "abort":
            assert traffic.scheduler.guard_counts["snug_handoff_pages_verified"] == 13 + 6
            assert "Cache guard" not in log.text
            prompt = random_tokens(2, 40)
            parameters = prefiller.prefill(prompt)
            prefiller.call(change_a_byte, parameters, 1)
            assert answer(traffic, prompt, parameters).finish_reason == "error"


@pytest.mark.slow
def test_pools_on_one_node_share_a_fit_though_their_experts_differ(prefiller, skewed, log):
    with pair(prefiller, skewed) as traffic:
        assert answer(traffic, PROMPT, prefiller.prefill(PROMPT)).finish_reason == "length"
    assert "fp8_e4m3, fitted (" in log.text
    assert WARNING not in log.text


@pytest.mark.slow
def test_pool_with_a_fit_refuses_one_without(prefiller, skewed, log):
    with pair(prefiller, skewed, prefill={"options": {"calibration": "off"}}) as traffic:
        assert answer(traffic, PROMPT, prefiller.prefill(PROMPT)).finish_reason == "error"
    assert "another calibration ('none') than this pool ('fitted')" in log.text
