"""`--kv-cache-dtype snug_int4` in a real engine."""

import re

import pytest
from vllm.config import KVTransferConfig
from vllm.platforms import current_platform

from attention_backends.calibrated import CalibratedAttention
from engine_ext.cli.drill import trial
from engine_ext.cli.drill.damage import change_bytes
from engine_ext.cli.drill.faults import FAULTS, add
from engine_ext.cli.drill.session import try_guarded

from rig.engines import TINY, Traffic, chosen_logprobs, fits_of, generate, greedy, score, slow, start
from rig.models.checkpoints import add_mtp_layer, random_tokens
from rig.models.int4_cache import assert_rounds_as_documented
from rig.sound_traffic import mixed_traffic
from rig.tolerances import distance

INT4 = TINY | {"kv_cache_dtype": "snug_int4", "block_size": None}
KEEP = {"experts": "keep"}
FAMILIES = ["moe", "mla"]


def answer(llm, prompt, num_tokens):
    result = generate(llm, prompt, greedy(num_tokens))
    (output,) = result.outputs
    return [*prompt, *output.token_ids], chosen_logprobs(output.token_ids, output.logprobs), result.num_cached_tokens


@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_decode_and_a_prefix_hit_round_as_documented(tiny, log, family):
    with start(tiny(family), KEEP, INT4, dtype="float32", max_num_batched_tokens=100) as llm:
        fit = fits_of(llm)[0]
        scored = score(llm, random_tokens(0, 300), 60)
        *hit, num_cached_tokens = answer(llm, random_tokens(0, 300) + random_tokens(1, 3), 60)
    assert num_cached_tokens == 256
    assert_rounds_as_documented(tiny(family), *scored, fit)
    assert_rounds_as_documented(tiny(family), *hit, fit)
    assert "cache:   snug_int4, fitted" in log.text
    assert "does not check" not in log.text


@pytest.mark.parametrize("asynchronous", [*slow(False), True], ids=["sync", "async"])
@pytest.mark.parametrize("family", ["moe", *slow("mla")])
def test_preempted_requests_end_as_they_would_alone(tiny, log, family, asynchronous):
    prompts = [random_tokens(seed, 100) for seed in range(3)]
    limits = {"num_gpu_blocks_override": 24, "max_model_len": 256, "max_num_batched_tokens": 40}
    with start(tiny(family), KEEP, INT4, dtype="float32", async_scheduling=asynchronous, **limits) as llm:
        log.clear()
        traffic = Traffic(llm)
        requests = [traffic.add(str(i), prompt, greedy(120)) for i, prompt in enumerate(prompts)]
        outputs = traffic.finish()
        assert any(request.num_preemptions for request in requests)
        for i, prompt in enumerate(prompts):
            output = outputs[str(i)]
            _, alone = score(llm, [*prompt, *output.token_ids], 1)
            assert distance(chosen_logprobs(output.token_ids, output.logprobs), alone[-121:-1]) < 0.01
        assert all(mixed_traffic(llm, seed=1, arrivals=40, longest=120))
    assert not log.messages


@pytest.mark.parametrize("family", ["moe", *slow("mla")])
def test_guard_catches_every_fault_of_the_drill_and_one_in_a_recent_block(tiny, family):
    def recent_block_changes(traffic):
        add(traffic, "victim", "bystander")
        while len(traffic.outputs) < 2:
            traffic.step()
        yield
        block_id = traffic.manager.get_block_ids(traffic.ids["victim"])[1][-2]
        assert traffic.engine.collective_rpc(change_bytes, args=("layer_zeroed", 1, block_id, 0)) == [True]

    with start(tiny(family), {"guard": "abort"}, INT4) as llm:
        results = {name: try_guarded(llm.llm_engine, fault) for name, fault in FAULTS.items()}
        found = trial.run(llm.llm_engine, recent_block_changes, faulty=True)
    assert {name: result for name, result in results.items() if result["missed"]} == {}
    assert (found.rule, len(found.victim.token_ids)) == ("overwrite", found.sound_tokens)


@pytest.mark.slow
@pytest.mark.parametrize(("interval", "hits"), [(0, [0, 0, 192]), (64, [0, 192, 192])])
def test_shared_prefix_is_a_hit_once_its_recent_tokens_are_kept(tiny, interval, hits):
    """As docs/int4-cache.md says."""
    with start(tiny(), KEEP, INT4, prefix_cache_retention_interval=interval) as llm:
        prompts = [random_tokens(0, 200) + random_tokens(seed, 150) for seed in (1, 2, 3)]
        assert [generate(llm, prompt, greedy(1)).num_cached_tokens for prompt in prompts] == hits


@pytest.mark.slow
def test_engine_runs_as_many_requests_at_once_as_its_message_says(tiny, log):
    limits = {"num_gpu_blocks_override": 110, "max_model_len": 512, "max_num_seqs": 16, "max_num_batched_tokens": 512}
    with start(tiny(), KEEP, INT4, **limits) as llm:
        num_requests = int(re.search(r"([\d,]+) tokens", log.text)[1].replace(",", "")) // 512
        traffic = Traffic(llm)
        requests = [traffic.add(str(i), random_tokens(i, 470), greedy(40)) for i in range(num_requests)]
        while len(traffic.outputs) < num_requests:
            traffic.step()
        assert len(traffic.scheduler.running) == num_requests == 6  # vLLM's own count is 2.
        traffic.finish()
    assert not any(request.num_preemptions for request in requests)


@pytest.mark.slow
@pytest.mark.two_ranks
@pytest.mark.parametrize("kind", ["tensor_parallel_size", "pipeline_parallel_size"])
@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_round_as_documented(tiny, family, kind):
    with start(tiny(family), KEEP, INT4, dtype="float32", **{kind: 2}) as llm:
        assert_rounds_as_documented(tiny(family), *score(llm, random_tokens(0, 200), 30), fits_of(llm)[0])


@pytest.mark.slow
@pytest.mark.interpreted
@pytest.mark.parametrize("family", FAMILIES)
def test_rejected_drafts_leave_no_trace(tiny, log, family):
    if current_platform.uses_standalone_cpu_model_runner():
        pytest.skip("this runner does not speculate")
    if family == "mla":
        checkpoint, speculation = tiny(family, edit=add_mtp_layer), {"method": "mtp"}
    else:  # The drafter has no fit, so it is often right and sometimes wrong.
        checkpoint, speculation = tiny(), {"method": "draft_model", "model": tiny()}
    arguments = {"speculative_config": speculation | {"num_speculative_tokens": 2}, "disable_log_stats": False}
    with start(checkpoint, KEEP, INT4, dtype="float32", max_num_seqs=2, **arguments) as llm:
        log.clear()
        tokens, logprobs, _ = answer(llm, random_tokens(0, 120), 40)
        counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
        fit = fits_of(llm)[0]
        layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
        rotated_drafts = [layer for layer in layers if isinstance(layer, CalibratedAttention) and layer.is_draft_layer]
    assert len(rotated_drafts) == (0 if family == "mla" else 2)
    assert 0 < counts["vllm:spec_decode_num_accepted_tokens"] < counts["vllm:spec_decode_num_draft_tokens"]
    assert not log.messages
    assert_rounds_as_documented(tiny(family), tokens, logprobs, fit)


@pytest.mark.slow
def test_offloaded_blocks_come_back_with_their_first_and_recent_tokens(tiny, log, monkeypatch):
    connector = KVTransferConfig(
        kv_connector="SimpleCPUOffloadConnector",
        kv_connector_module_path="rig.offloading",
        kv_role="kv_both",
        kv_connector_extra_config={"num_cpu_blocks": 64},
    )
    with start(tiny(), KEEP, INT4, dtype="float32", kv_transfer_config=connector) as llm:
        log.clear()
        _, first, _ = answer(llm, random_tokens(0, 200), 20)
        Traffic(llm).finish()
        assert llm.reset_prefix_cache()
        _, loaded, num_cached_tokens = answer(llm, random_tokens(0, 200), 20)
    assert num_cached_tokens == 192
    assert distance(first, loaded) < 0.01
    assert not log.messages


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [("granite", {}, "heads of size 32"), ("mla", {"kv_lora_rank": 96}, "heads of size 96 with a rotary part of 64")],
)
def test_heads_that_the_kernels_lack_are_refused(tiny, family, changes, cause):
    with (
        pytest.raises(ValueError, match=f"4-bit cache does not support {cause};"),
        start(tiny(family, **changes), None, INT4),
    ):
        pass


@pytest.mark.slow
@pytest.mark.interpreted
def test_drafter_with_other_heads_is_refused(tiny):
    if current_platform.uses_standalone_cpu_model_runner():
        pytest.skip("this runner does not speculate")
    speculation = {"method": "draft_model", "model": tiny(num_key_value_heads=4), "num_speculative_tokens": 2}
    with (
        pytest.raises(ValueError, match="whose key heads differ"),
        start(tiny(), None, INT4, speculative_config=speculation),
    ):
        pass
