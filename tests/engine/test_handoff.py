"""What arrives in a decode pool, over real NIXL, against the prefill pool's own blocks."""

import os
import socket

import pytest
import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group

from rig.engines import BLOCK_SIZE, chosen_logprobs, greedy, on_the_cpu, slow
from rig.models.checkpoints import random_tokens
from rig.models.published import MODELS
from rig.pools import (
    answer,
    cached_blocks,
    change_a_byte,
    decode,
    is_empty,
    pair,
    received_blocks,
    staged_blocks,
    start_pool,
)
from rig.tolerances import distance

FP8 = torch.float8_e4m3fn
FIRST = random_tokens(0, 150)  # Two chunks of prefill, and a last block that is not full.
SECOND = FIRST[:70] + random_tokens(1, 90)  # A prefix hit in both pools, and a last block that is full.
TOLERANCE = 0.1  # In a logprob, on average: the prefill pool has a 16-bit cache.
KEEP = {"experts": "keep"}
SCALED = {"scaled": True, "scales": (3 / 64, 5 / 256)}  # Exact in BF16, in which vLLM may load them.


def divisors(blocks, scales):
    """An MLA cache has no dimension for heads, and one scale."""
    return torch.tensor(scales).repeat_interleave(blocks.shape[-1] // 2) if blocks.ndim == 4 else scales[0]


def rounded(blocks, scales):
    """Written apart from the product."""
    return (
        blocks if blocks.element_size() == 1 else (blocks.float() / divisors(blocks, scales)).clamp(-448, 448).to(FP8)
    )


def assert_arrives(prefiller, traffic, prompt, expect, first_block=0, tokens=1):
    """Bit for bit, in every layer and on every rank. The answer is the one that the decode pool gives by itself."""
    parameters = prefiller.prefill(prompt, tokens)
    sent, name = prefiller.call(cached_blocks, parameters), str(len(prompt))
    sources = decode(traffic, name, prompt, parameters).prefill_stats
    ranks, blocks = received_blocks(traffic, name), -(-len(prompt) // BLOCK_SIZE)
    for layer in ranks[0]:
        wanted, found = (
            torch.cat(parts, 1)
            if (parts := [rank[layer] for rank in pool if layer in rank])[0].ndim == 4
            else parts[-1]
            for pool in (sent, ranks)
        )
        wanted, found = (part[first_block:blocks].view(torch.uint8) for part in (expect(wanted), found))
        assert found[-1].any()
        assert torch.equal(found, wanted), layer
    result = traffic.finish()[name]
    assert (sources.num_local_cached_tokens, sources.num_computed_tokens) == (first_block * BLOCK_SIZE, 0)
    assert_is_its_own_answer(traffic, prompt, result)


def assert_is_its_own_answer(traffic, prompt, result):
    assert len(result.token_ids) == 8
    tokens = [*prompt, *result.token_ids]
    traffic.add("alone", tokens, greedy(1, prompt_logprobs=0))
    while not (outputs := traffic.engine.step()):
        pass
    traffic.finish()
    alone = chosen_logprobs(result.token_ids, outputs[0].prompt_logprobs[-8:])
    assert distance(chosen_logprobs(result.token_ids, result.logprobs), alone) < TOLERANCE


def assert_hands_over(prefiller, traffic, expect):
    assert_arrives(prefiller, traffic, FIRST, expect)
    assert_arrives(prefiller, traffic, SECOND, expect, first_block=70 // BLOCK_SIZE)
    assert traffic.scheduler.guard_counts["snug_handoff_pages_verified"] == 10 + 6
    assert not traffic.scheduler.guard_counts["snug_violations:handoff"]
    assert prefiller.call(is_empty)
    assert not traffic.has_leaked()


@pytest.mark.parametrize("name", ["Mixtral", *slow("Kimi K2.5", "GLM-5.2")])
def test_blocks_arrive_as_the_fp8_rounding_of_the_prefillers(prefiller, published, name, log):
    model, cores = published(**MODELS[name], **SCALED), os.sched_getaffinity(0)
    with pair(prefiller, model.path, KEEP) as traffic:
        assert os.sched_getaffinity(0) == cores
        assert "pool:    decode, takes fp8_e4m3 blocks, and verifies each" in log.text
        assert "KV connector" not in log.text
        assert_hands_over(prefiller, traffic, lambda blocks: rounded(blocks, model.cache_scales))


@pytest.mark.slow
@pytest.mark.two_ranks
@pytest.mark.parametrize(
    ("name", "prefill", "ranks"),
    [
        ("Mixtral", {}, 2),
        ("GLM-5.2", {}, 2),
        ("Kimi K2.5", {}, 2),
        ("Mixtral", {"tensor_parallel_size": 2}, 1),
        ("GLM-5.2", {"pipeline_parallel_size": 2}, 1),
    ],
)
def test_pools_may_differ_in_their_ranks(prefiller, published, name, prefill, ranks):
    model = published(**MODELS[name], **SCALED)
    with pair(prefiller, model.path, KEEP, prefill, tensor_parallel_size=ranks) as traffic:
        assert_hands_over(prefiller, traffic, lambda blocks: rounded(blocks, model.cache_scales))
        if not prefill:  # The byte is in the last head, which only the last rank reads.
            prefiller.call(change_a_byte, parameters := prefiller.prefill(prompt := random_tokens(2, 40)), 1)
            assert answer(traffic, prompt, parameters).finish_reason == "error"
            assert not traffic.has_leaked()


@pytest.mark.parametrize(
    ("sender", "receiver"), [("bfloat16", "bfloat16"), ("fp8_e4m3", "fp8_e4m3"), ("fp8_e4m3", "bfloat16")]
)
@pytest.mark.slow
def test_either_pool_may_have_either_cache(prefiller, published, sender, receiver):
    model = published(**MODELS["Mixtral"], **SCALED)
    prefill = {"options": {"decode_cache": receiver}, "kv_cache_dtype": sender}

    def expect(blocks):
        scales = divisors(blocks, model.cache_scales)
        return blocks if sender == receiver else (blocks.view(FP8).float() * scales).bfloat16()

    with pair(prefiller, model.path, KEEP, prefill, kv_cache_dtype=receiver) as traffic:
        assert_hands_over(prefiller, traffic, expect)


@pytest.mark.slow
def test_windowed_layers_send_only_their_last_blocks(prefiller, tiny):
    with pair(prefiller, tiny("hybrid")) as traffic:
        for prompt, tokens in ((FIRST, 1), (SECOND, 30)):  # The window has moved on by the time that the second ends.
            parameters = prefiller.prefill(prompt, tokens)
            assert sorted(map(len, parameters["remote_block_ids"])) == [3, 10]
            assert_is_its_own_answer(traffic, prompt, answer(traffic, prompt, parameters))
        assert traffic.scheduler.guard_counts["snug_handoff_pages_verified"] > 16
        assert prefiller.call(is_empty)


@on_the_cpu
def test_sparse_blocks_are_staged_as_fp8_ds_mla_beside_the_indexers(prefiller, published):
    """No CPU kernel reads this format, so it goes no further than the staging buffer."""
    prefiller.start(published(**MODELS["GLM-5.2"]).path, {"decode_cache": "fp8_ds_mla"})
    parameters = prefiller.prefill(SECOND)
    (sent,), staged = prefiller.call(cached_blocks, parameters), prefiller.call(staged_blocks, parameters)
    assert sorted(blocks.shape[-1] for blocks in staged.values()) == [132, 132, 656, 656, 656]
    for layer, blocks in sent.items():
        found = staged[layer][:, 0]
        if "indexer" not in layer:
            tiles = blocks[..., :512].float().unflatten(-1, (4, 128))
            scales = 2 ** (tiles.abs().amax(-1) / 448).log2().ceil()
            parts = (tiles / scales[..., None]).to(FP8).flatten(-2), scales, blocks[..., 512:]
            blocks = torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1)
        assert torch.equal(found, blocks)


@pytest.mark.slow
def test_staging_buffer_comes_out_of_the_caches_memory_and_holds_the_longest_prompt(tiny, log):
    memory = {"kv_cache_memory_bytes": 3 << 20}
    for options, tokens in (({}, 2048), ({"staging_tokens": 512}, 512)):
        with start_pool("prefill", tiny(), options, **memory) as traffic:
            staging = get_kv_transfer_group().connector_worker.staging
            assert staging.memory.nbytes + len(traffic.pool.blocks) * BLOCK_SIZE * 1024 == 3 << 20
            assert f"from a staging buffer of {tokens:,} tokens" in log.text
    for tokens, message in ((100, "holds 112 tokens, and a prompt may have 512"), (10**6, "no memory for the cache")):
        with pytest.raises(ValueError, match=message), start_pool("prefill", tiny(), {"staging_tokens": tokens}):
            pass


@pytest.mark.slow
def test_taken_side_channel_stops_a_prefill_pool_by_name_and_no_decode_pool(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        message = f"already in use.*:{port}.*VLLM_NIXL_SIDE_CHANNEL_PORT"
        with pytest.raises(ValueError, match=message), start_pool("prefill", tiny(), port=port):
            pass
        with start_pool("decode", tiny(), port=port) as traffic:
            assert answer(traffic, FIRST, None).finish_reason == "length"
