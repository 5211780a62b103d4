"""Sound traffic raises no alarm."""

import pytest
from safetensors.torch import load_file, save_file
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.platforms import current_platform
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT

from engine_ext.cli.drill.damage import change_bytes, set_table_entry

from rig.engines import Traffic, generate, greedy, scheduler_of, slow, start
from rig.models.checkpoints import random_tokens
from rig.sound_traffic import mixed_traffic

OFFLOAD = {"kv_connector": "HostOffloadConnector", "kv_connector_module_path": "rig.offloading", "kv_role": "kv_both"}
OFFLOAD |= {"kv_connector_extra_config": {"num_cpu_blocks": 32}}


@pytest.mark.parametrize("asynchronous", [*slow(False), True], ids=["sync", "async"])
@pytest.mark.parametrize(("family", "blocks"), [*slow(("moe", 18), ("windowed_moe", 14)), ("hybrid", 28)])
def test_mixed_traffic_raises_no_alarm(tiny, log, family, blocks, asynchronous):
    limits = {"num_gpu_blocks_override": blocks, "max_model_len": 144, "max_num_batched_tokens": 40}
    with start(tiny(family), async_scheduling=asynchronous, **limits) as llm:
        assert ("AsyncScheduler" in type(Traffic(llm).scheduler).__name__) == asynchronous
        log.clear()
        assert all(mixed_traffic(llm, seed=1, arrivals=60))
    assert not log.messages


@pytest.mark.interpreted
def test_speculation_with_rejections_raises_no_alarm(tiny, log):
    """The drafter is the same checkpoint without INT4, so it is often right and sometimes wrong."""
    if current_platform.uses_standalone_cpu_model_runner():
        pytest.skip("this runner does not speculate")
    speculation = {"method": "draft_model", "model": tiny(), "num_speculative_tokens": 3}
    with start(tiny(), {"experts": "int4"}, speculative_config=speculation, disable_log_stats=False) as llm:
        log.clear()
        traffic = Traffic(llm)
        for i in range(3):
            traffic.add(str(i), random_tokens(0, 20) + random_tokens(i + 1, 5 * i), greedy(20))
        assert [output.finish_reason for output in traffic.finish().values()] == ["length"] * 3
        counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    assert 0 < counts["vllm:spec_decode_num_accepted_tokens"] < counts["vllm:spec_decode_num_draft_tokens"]
    assert not log.messages


@pytest.mark.slow
def test_step_made_up_by_fault_recovery_is_passed_on(tiny):
    with start(tiny()) as llm:
        assert Traffic(llm).scheduler.update_from_output(SchedulerOutput.make_empty(), EMPTY_MODEL_RUNNER_OUTPUT) == {}


@pytest.mark.slow
def test_offloaded_block_is_verified_when_it_comes_back(tiny, log):
    def ask():
        traffic = Traffic(llm)
        traffic.add("request", random_tokens(0, 70), greedy(4))
        output = traffic.finish()["request"]
        assert llm.reset_prefix_cache()
        return traffic.cached_tokens > 0, output.finish_reason

    with start(tiny(), kv_transfer_config=KVTransferConfig(**OFFLOAD)) as llm:
        assert "does not check" not in log.text
        assert (ask(), ask()) == ((False, "length"), (True, "length"))
        for layer in get_kv_transfer_group().worker_handler.cpu_kv_caches.values():
            layer[:, 7] ^= 1
        assert ask()[1] == "length"
        assert log.text.count("broke rule 'checksum'") == 1
        assert ask()[1] == "length"
        assert log.text.count("broke rule 'checksum'") == 1  # The store has been reset.


@pytest.mark.slow
def test_store_among_several_connectors_is_reset_after_a_fault(tiny, log):
    """Otherwise it would finish storing a block whose hash has been evicted, which vLLM asserts against."""
    connector = KVTransferConfig(
        kv_connector="MultiConnector", kv_role="kv_both", kv_connector_extra_config={"connectors": [OFFLOAD]}
    )
    with start(tiny(), {"guard": "abort"}, kv_transfer_config=connector) as llm:
        assert "does not check" not in log.text
        traffic = Traffic(llm)
        traffic.add("victim", random_tokens(0, 70), greedy(8))
        traffic.step()
        llm.collective_rpc(set_table_entry, args=(traffic.ids["victim"], 0, 0, 0))
        assert traffic.finish()["victim"].finish_reason == "error"
        assert generate(llm, random_tokens(0, 70), greedy(1)).num_cached_tokens == 0
    assert "clear it" not in log.text


@pytest.mark.slow
def test_blocks_that_a_connector_loads_raise_no_alarm(tiny, log, tmp_path):
    connector = KVTransferConfig(
        kv_connector="ExampleConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"shared_storage_path": str(tmp_path)},
    )
    with start(tiny(), kv_transfer_config=connector) as llm:
        assert "what ExampleConnector loads, which it counts as unverified" in log.text
        log.clear()
        first = generate(llm, random_tokens(0, 70), greedy(8))
        assert llm.reset_prefix_cache()
        loaded, hit = (generate(llm, random_tokens(0, 70), greedy(8)) for _ in range(2))
        assert scheduler_of(llm).guard_counts["snug_pages_unverified"] == 4

        # It also loads over the blocks of a shorter local hit, whose bytes need not be those that it stored.
        assert llm.reset_prefix_cache()
        generate(llm, random_tokens(0, 70)[:20], greedy(1))
        for path in tmp_path.rglob("*.safetensors"):
            save_file({name: tensor.flip(-1) for name, tensor in load_file(path).items()}, path)
        assert generate(llm, random_tokens(0, 70), greedy(1)).num_cached_tokens == 64
    assert (first.num_cached_tokens, loaded.num_cached_tokens) == (0, 64)
    assert first.outputs[0].token_ids == loaded.outputs[0].token_ids == hit.outputs[0].token_ids
    assert not log.messages


@pytest.mark.slow
def test_changed_hit_is_not_taken_in_with_a_synchronous_load(tiny, log, tmp_path):
    connector = KVTransferConfig(
        kv_connector="ExampleConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"shared_storage_path": str(tmp_path)},
    )
    with start(tiny(), kv_transfer_config=connector) as llm:
        generate(llm, random_tokens(0, 70), greedy(1))
        assert llm.reset_prefix_cache()
        generate(llm, random_tokens(0, 70)[:20], greedy(1))
        (cached,) = (block.block_id for block in Traffic(llm).block_pool.blocks if block.block_hash)
        llm.collective_rpc(change_bytes, args=("zeroed", 0, cached, 0))
        generate(llm, random_tokens(0, 70), greedy(1))
    assert "broke rule 'checksum'" in log.text
