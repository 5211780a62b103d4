"""Logprobs against transformers."""

import pytest
import torch
from transformers import AutoTokenizer

from rig.engines import TINY, chosen_logprobs, generate, greedy, rounding_of, score, slow, start
from rig.models.checkpoints import GRANITE, Reference, random_tokens
from rig.tolerances import assert_agrees, distance

PROMPT = random_tokens(0, 300)  # Three chunks of prefill, and many windows.
UNIT_SCALES = (1.0, 1.0)
UNROUNDED = {"options": {"experts": "keep"}, "kv_cache_dtype": "bfloat16"}


@pytest.mark.parametrize("family", ["moe", *slow("windowed_moe", "hybrid")])
def test_without_rounding_logprobs_agree_to_bf16_noise(tiny, family):
    with start(tiny(family), **UNROUNDED) as llm:
        assert_agrees(tiny(family), *score(llm, PROMPT, 40))


@pytest.mark.parametrize(
    ("family", "dtype", "options"),
    [
        ("moe", torch.bfloat16, None),
        *slow(("moe", torch.float16, {"group_size": 64})),
        ("windowed_moe", torch.bfloat16, {"group_size": 128}),
    ],
)
def test_logprobs_agree_with_a_reference_that_rounds_alike(tiny, family, dtype, options):
    checkpoint, group_size = tiny(family, dtype=dtype), (options or {}).get("group_size", 32)
    with start(checkpoint, options) as llm:
        tokens, logprobs = score(llm, PROMPT, 40)
        fit = rounding_of(llm)
    error = assert_agrees(checkpoint, tokens, logprobs, group_size, fit, dtype)
    # Each rounding is really there: a reference without it is farther away.
    assert error < distance(logprobs, Reference(checkpoint, torch.float32).logprobs(tokens, fit)) / 2
    assert error < distance(logprobs, Reference(checkpoint, torch.float32, group_size).logprobs(tokens))


def test_dense_model_gets_the_fp8_cache(tiny, log):
    with start(tiny("hybrid")) as llm:
        assert_agrees(tiny("hybrid"), *score(llm, PROMPT, 40), scales=rounding_of(llm))
    assert "experts: none\n  cache:   fp8_e4m3" in log.text


def test_prefix_hit_gives_the_logprobs_of_a_full_prefill(tiny):
    with start(tiny()) as llm:
        cold, warm = (generate(llm, PROMPT, greedy(16)) for _ in range(2))
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, 288)
    assert cold.outputs[0].token_ids == warm.outputs[0].token_ids
    assert distance(*(chosen_logprobs(r.outputs[0].token_ids, r.outputs[0].logprobs) for r in (cold, warm))) < 0.02


def test_checkpoints_own_cache_scales_are_used_without_a_fit(tiny):
    scales = (0.004, 0.002)  # So small that the largest keys and values saturate.

    def add_scales(tensors):
        for layer in range(2):
            for name, scale in zip("kv", scales, strict=True):
                tensors[f"model.layers.{layer}.self_attn.{name}_proj.{name}_scale"] = torch.tensor(scale)

    with start(tiny(edit=add_scales), {"calibration": "off"}) as llm:
        tokens, logprobs = score(llm, PROMPT, 40)
    error = assert_agrees(tiny(), tokens, logprobs, 32, scales)
    assert error < distance(logprobs, Reference(tiny(), torch.float32, 32).logprobs(tokens, UNIT_SCALES)) / 3


@pytest.mark.slow
@pytest.mark.parametrize("rounded", [False, True], ids=["unrounded", "defaults"])
def test_granite_agrees_with_transformers(rounded):
    text = (
        "A paged cache splits each sequence into blocks of equal size, and a table says where each block lives. "
        "Requests that begin with the same words can share blocks, which saves both memory and time. The danger is "
        "that one wrong entry in the table makes a request read what another user wrote, and nothing in the arithmetic "
        "will notice. A mixture of experts has a different problem: most of its weights sit idle for any one token, "
        "yet all of them must fit on the device. Rounding them to four bits helps, because decoding spends its time "
        "waiting for memory. In the rest of this note we look at what each change costs in accuracy."
    )
    small = {key: TINY[key] for key in ("max_num_seqs", "max_num_batched_tokens")} | {"max_model_len": 512}
    with start(GRANITE, defaults=small, kv_cache_memory_bytes=64 << 20, **({} if rounded else UNROUNDED)) as llm:
        tokens, logprobs = score(llm, AutoTokenizer.from_pretrained(GRANITE)(text).input_ids, 64)
        fit = rounding_of(llm)
    assert_agrees(GRANITE, tokens, logprobs, *((32, fit) if rounded else ()))
