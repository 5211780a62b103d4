"""What arrives in a decode pool, over real NIXL, against the prefill pool's own blocks."""

import itertools
import math
import os
import socket
from functools import partial

import pytest
import torch
from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown
from vllm.model_executor.models.utils import extract_layer_index

from rig.engines import BLOCK_SIZE, chosen_logprobs, greedy, on_the_cpu, rounding_of, slow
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
    staging_buffer,
    start_pool,
)
from rig.tolerances import distance

FP8 = torch.float8_e4m3fn
FIRST = random_tokens(0, 150)  # Two chunks of prefill, and a last block that is not full.
SHARED_TOKENS = 70
SECOND = FIRST[:SHARED_TOKENS] + random_tokens(1, 90)  # A prefix hit in both pools, and a last block that is full.
TOLERANCE = 0.1  # In a logprob, on average: the prefill pool has a 16-bit cache.
KEEP = {"experts": "keep"}
UNFITTED = {"calibration": "off"}  # The checkpoint's own scales then apply.
SCALED = {"scaled": True, "scales": (3 / 64, 5 / 256)}  # Exact in BF16, in which vLLM may load them.
VERIFIED = "snug_handoff_pages_verified"


def has_heads(blocks):
    """An MLA cache has no dimension for heads."""
    return blocks.ndim == 4


def column_scales(blocks, scales):
    k_scale, _ = scales
    if not has_heads(blocks):
        return k_scale
    return torch.tensor(scales).repeat_interleave(blocks.shape[-1] // 2)


def rounded_to_fp8(blocks, scales):
    """Written apart from the conversion that it checks."""
    if blocks.element_size() == 1:  # An indexer's.
        return blocks
    return (blocks.float() / column_scales(blocks, scales)).clamp(-448, 448).to(FP8)


def rounded_under(blocks, layer, fit):
    """A prefill pool's own keys are in the fit's basis already, so only the scales are left to apply."""
    scales = tuple(fit[extract_layer_index(layer)].scales[1:].tolist()) if isinstance(fit, dict) else fit
    return rounded_to_fp8(blocks, scales)


def whole_layer(blocks_by_rank, layer):
    """Joins the heads of the ranks that hold the layer. Each has all of an MLA layer."""
    shares = [blocks[layer] for blocks in blocks_by_rank if layer in blocks]
    return torch.cat(shares, 1) if has_heads(shares[0]) else shares[-1]


def assert_arrives(prefiller, traffic, prompt, convert, num_hit_blocks=0):
    """Bit for bit, in every layer and on every rank. The answer is the one that the decode pool gives by itself."""
    parameters = prefiller.prefill(prompt)
    sent = prefiller.call(cached_blocks, parameters)
    name = str(len(prompt))
    stats = decode(traffic, name, prompt, parameters).prefill_stats
    received = received_blocks(traffic, name)

    read_blocks = slice(num_hit_blocks, math.ceil(len(prompt) / BLOCK_SIZE))
    for layer in received[0]:
        expected = convert(whole_layer(sent, layer), layer)[read_blocks].view(torch.uint8)
        found = whole_layer(received, layer)[read_blocks].view(torch.uint8)
        assert found[-1].any()
        assert torch.equal(found, expected), layer

    result = traffic.finish()[name]
    assert stats.num_local_cached_tokens == num_hit_blocks * BLOCK_SIZE
    assert stats.num_computed_tokens == 0
    assert_is_its_own_answer(traffic, prompt, result)


def assert_is_its_own_answer(traffic, prompt, result):
    assert len(result.token_ids) == 8
    traffic.add("alone", [*prompt, *result.token_ids], greedy(1, prompt_logprobs=0))
    outputs = []
    while not outputs:
        outputs = traffic.engine.step()
    traffic.finish()
    alone = chosen_logprobs(result.token_ids, outputs[0].prompt_logprobs[-8:])
    handed_over = chosen_logprobs(result.token_ids, result.logprobs)
    assert distance(handed_over, alone) < TOLERANCE


def assert_hands_over(prefiller, traffic, convert):
    """`convert` says what a layer's blocks in the prefill pool should be in the decode pool."""
    assert_arrives(prefiller, traffic, FIRST, convert)
    assert_arrives(prefiller, traffic, SECOND, convert, num_hit_blocks=SHARED_TOKENS // BLOCK_SIZE)
    assert traffic.scheduler.guard_counts[VERIFIED] == 10 + 6
    assert not traffic.scheduler.guard_counts["snug_violations:handoff"]
    assert prefiller.call(is_empty)
    assert not traffic.has_leaked()


@pytest.mark.parametrize("name", ["Mixtral", *slow("Kimi K2.5", "GLM-5.2")])
def test_blocks_arrive_as_the_fp8_rounding_of_the_prefillers(prefiller, published, name, log):
    model = published(**MODELS[name], **SCALED)
    cores = os.sched_getaffinity(0)
    with pair(prefiller, model.path, KEEP) as traffic:
        assert os.sched_getaffinity(0) == cores
        assert "pool:    decode, takes fp8_e4m3 blocks, and verifies each" in log.text
        assert "KV connector" not in log.text
        assert_hands_over(prefiller, traffic, partial(rounded_under, fit=rounding_of(traffic.engine)))


@pytest.mark.slow
@pytest.mark.two_ranks
@pytest.mark.parametrize(
    ("name", "prefill", "decode_ranks"),
    [
        ("Mixtral", {}, 2),
        ("GLM-5.2", {}, 2),
        ("Kimi K2.5", {}, 2),
        ("Mixtral", {"tensor_parallel_size": 2}, 1),
        ("GLM-5.2", {"pipeline_parallel_size": 2}, 1),
    ],
)
def test_pools_may_differ_in_their_ranks(prefiller, published, name, prefill, decode_ranks):
    model = published(**MODELS[name], **SCALED)
    with pair(prefiller, model.path, KEEP, prefill, tensor_parallel_size=decode_ranks) as traffic:
        assert_hands_over(prefiller, traffic, partial(rounded_under, fit=rounding_of(traffic.engine)))
        if decode_ranks > 1:  # The changed byte is in the last head, which only the last rank reads.
            prompt = random_tokens(2, 40)
            parameters = prefiller.prefill(prompt)
            prefiller.call(change_a_byte, parameters, 1)
            assert answer(traffic, prompt, parameters).finish_reason == "length"  # It was computed again.
            assert traffic.scheduler.guard_counts["snug_violations:handoff"] == 1
            assert not traffic.has_leaked()


@pytest.mark.parametrize(("prefill_cache", "decode_cache"), list(itertools.product(("bfloat16", "fp8_e4m3"), repeat=2)))
@pytest.mark.slow
def test_either_pool_may_have_either_cache(prefiller, published, prefill_cache, decode_cache):
    model = published(**MODELS["Mixtral"], **SCALED)
    prefill = {"options": UNFITTED | {"decode_cache": decode_cache}, "kv_cache_dtype": prefill_cache}

    def convert(blocks, _layer):
        if prefill_cache == decode_cache:
            return blocks
        if decode_cache == "fp8_e4m3":
            return rounded_to_fp8(blocks, model.cache_scales)
        return (blocks.view(FP8).float() * column_scales(blocks, model.cache_scales)).bfloat16()

    with pair(prefiller, model.path, KEEP | UNFITTED, prefill, kv_cache_dtype=decode_cache) as traffic:
        assert_hands_over(prefiller, traffic, convert)


@pytest.mark.slow
def test_windowed_layers_send_only_their_last_blocks(prefiller, tiny):
    with pair(prefiller, tiny("hybrid")) as traffic:
        # The second request generates so many tokens in the prefill pool that its window has moved on when it ends.
        for prompt, num_generated in ((FIRST, 1), (SECOND, 30)):
            parameters = prefiller.prefill(prompt, num_generated)
            assert sorted(len(block_ids) for block_ids in parameters["remote_block_ids"]) == [3, 10]
            assert_is_its_own_answer(traffic, prompt, answer(traffic, prompt, parameters))
        assert traffic.scheduler.guard_counts[VERIFIED] > 16
        assert prefiller.call(is_empty)


def as_ds_mla(blocks):
    """Written apart from the conversion that it checks."""
    tiles = blocks[..., :512].float().unflatten(-1, (4, 128))
    scales = 2 ** (tiles.abs().amax(-1) / 448).log2().ceil()
    codes = (tiles / scales[..., None]).to(FP8).flatten(-2)
    rotary = blocks[..., 512:]
    return torch.cat([section.contiguous().view(torch.uint8) for section in (codes, scales, rotary)], -1)


@on_the_cpu
def test_sparse_blocks_are_staged_as_fp8_ds_mla_beside_the_indexers(prefiller, published):
    """No CPU kernel reads this format, so it goes no further than the staging buffer."""
    prefiller.start(published(**MODELS["GLM-5.2"]).path, {"decode_cache": "fp8_ds_mla"})
    parameters = prefiller.prefill(SECOND)
    (cached,) = prefiller.call(cached_blocks, parameters)
    staged = prefiller.call(staged_blocks, parameters)
    assert sorted(blocks.shape[-1] for blocks in staged.values()) == [132, 132, 656, 656, 656]
    for layer, blocks in cached.items():
        expected = blocks if "indexer" in layer else as_ds_mla(blocks)
        assert torch.equal(staged[layer][:, 0], expected)


@pytest.mark.slow
def test_staging_buffer_comes_out_of_the_caches_memory_and_holds_the_longest_prompt(tiny, log):
    memory_bytes = 3 << 20
    cached_token_bytes = 1024
    for options, num_tokens in (({}, 2048), ({"staging_tokens": 512}, 512)):
        with start_pool("prefill", tiny(), options, kv_cache_memory_bytes=memory_bytes) as traffic:
            cache_bytes = len(traffic.block_pool.blocks) * BLOCK_SIZE * cached_token_bytes
            assert staging_buffer().memory.nbytes + cache_bytes == memory_bytes
            assert f"from a staging buffer of {num_tokens:,} tokens" in log.text

    refusals = {100: "holds 112 tokens, and a prompt may have 512", 10**6: "no memory for the cache"}
    for num_tokens, message in refusals.items():
        with pytest.raises(ValueError, match=message), start_pool("prefill", tiny(), {"staging_tokens": num_tokens}):
            pass


@pytest.mark.slow
def test_taken_side_channel_stops_a_prefill_pool_by_name_and_no_decode_pool(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        _, port = taken.getsockname()
        message = f"already in use.*:{port}.*VLLM_NIXL_SIDE_CHANNEL_PORT"
        with pytest.raises(ValueError, match=message), start_pool("prefill", tiny(), port=str(port)):
            pass
        ensure_kv_transfer_shutdown()  # vLLM keeps the failed engine's connector for the next one in this process.
        with start_pool("decode", tiny(), port=str(port)) as traffic:
            assert answer(traffic, FIRST, None).finish_reason == "length"
