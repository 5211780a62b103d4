"""A prefill pool with a 16-bit cache, and a decode pool with the 4-bit one."""

import pytest
import torch

from attention_backends.kernels.int4 import codec
from attention_backends.kernels.int4.layout import (
    FIRST_SLOTS,
    FIRST_TOKENS,
    LAG,
    RowShape,
    codes_and_scales,
    first_rows,
)

from rig.engines import chosen_logprobs, slow
from rig.models.checkpoints import Reference, random_tokens
from rig.pools import answer, cached_blocks, change_a_byte, decode, is_empty, pack_in_short_runs, pair, received_blocks
from rig.tolerances import distance

INT4 = {"kv_cache_dtype": "snug_int4", "block_size": None}
ABORT = {"experts": "keep", "guard": "abort"}
SHAPES = {"moe": RowShape(64), "mla": RowShape(512, 64)}


def by_position(blocks):
    """[blocks, heads, slots, content] as [positions, heads, content]. An MLA layer has no dimension for its head."""
    return (blocks if blocks.ndim == 4 else blocks[:, None]).transpose(1, 2).flatten(0, 1)


def error_of(traffic, prefiller, checkpoint, prompt):
    result = answer(traffic, prompt, prefiller.prefill(prompt), 40)
    exact = Reference(checkpoint, torch.float32).logprobs([*prompt, *result.token_ids])[-40:]
    return distance(chosen_logprobs(result.token_ids, result.logprobs), exact)


def error_alone(traffic, checkpoint, prompt):
    """The decode pool computes a prompt that comes without parameters."""
    assert traffic.engine.reset_prefix_cache()
    result = answer(traffic, prompt, None, 40)
    exact = Reference(checkpoint, torch.float32).logprobs([*prompt, *result.token_ids])[-40:]
    return distance(chosen_logprobs(result.token_ids, result.logprobs), exact)


@pytest.mark.parametrize("family", ["moe", *slow("mla")])
def test_prompts_arrive_packed_with_their_first_and_recent_tokens(prefiller, tiny, log, family):
    shape = SHAPES[family]
    with pair(prefiller, tiny(family), ABORT, INT4, **INT4) as traffic:
        prefiller.call(pack_in_short_runs)
        log.clear()
        for length in (2, 17, 64, 81, 300):
            prompt = random_tokens(length, length)
            parameters = prefiller.prefill(prompt)
            (sources,) = prefiller.call(cached_blocks, parameters)
            decode(traffic, str(length), prompt, parameters)
            (arrived,) = received_blocks(traffic, str(length))
            for name, source in sources.items():
                rows = codec.rows_of(shape, *by_position(source)[:length].tensor_split([shape.head_size], -1))
                assert_holds(shape, rows, arrived[name], arrived[f"{name}.recent"])
            assert traffic.finish()[str(length)].finish_reason == "length"

        assert answer(traffic, prompt + [7] * 70, prefiller.prefill(prompt + [7] * 70)).finish_reason == "length"
        assert not log.messages
        prompt = random_tokens(0, 100)
        parameters = prefiller.prefill(prompt)
        prefiller.call(change_a_byte, parameters, -1)
        assert answer(traffic, prompt, parameters).finish_reason == "error"
        assert "Block 6 of the prompt arrived changed, on rank 0 in group 1" in log.text
        assert prefiller.call(is_empty)


def assert_holds(shape, rows, packed, recent):
    length = len(rows)
    packed = packed if packed.ndim == 4 else packed[:, None]
    torch.testing.assert_close(by_position(recent)[:length][-63:], rows[-63:], rtol=1e-3, atol=1e-4)
    num_first = min(length // 4, FIRST_TOKENS)
    first = by_position(first_rows(packed, shape))[:num_first]
    torch.testing.assert_close(first, rows[:num_first], rtol=1e-3, atol=1e-4)
    decoded = codec.decode(shape, *(by_position(plane)[FIRST_SLOTS:length] for plane in codes_and_scales(packed)))
    expected = rows[FIRST_TOKENS : max(length - LAG, 0)].float()
    assert ((decoded - expected).norm(dim=-1) < 0.15 * expected.norm(dim=-1)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefill", "decode_ranks"),
    [
        ({"max_model_len": 300}, 1),  # Contexts of two lengths give two fits.
        pytest.param({"tensor_parallel_size": 2}, 1, marks=pytest.mark.two_ranks),
        pytest.param({"pipeline_parallel_size": 2}, 2, marks=pytest.mark.two_ranks),
    ],
)
def test_answer_is_as_accurate_as_the_decode_pools_own(prefiller, tiny, log, prefill, decode_ranks):
    with pair(prefiller, tiny(), ABORT, INT4 | prefill, tensor_parallel_size=decode_ranks, **INT4) as traffic:
        prompts = [random_tokens(seed, 200) for seed in range(32)]  # One answer's error varies by a third.
        handed_over = sum(error_of(traffic, prefiller, tiny(), prompt) for prompt in prompts)
        assert traffic.scheduler.guard_counts["snug_handoff_pages_verified"] == len(prompts) * (4 + 5)
        alone = sum(error_alone(traffic, tiny(), prompt) for prompt in prompts)
    print(f"{handed_over / len(prompts):.4f} after a handoff, and {alone / len(prompts):.4f} alone")
    assert handed_over < 1.3 * alone
    assert "max_model_len" not in prefill or "A prefill pool has another fit" in log.text
