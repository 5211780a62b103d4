"""Each fault changes the victim's logits without the guard, and with it reaches no caller."""

import os
import re
from functools import partial

import pytest
import torch

from engine_ext.cli.drill.damage import change_bytes, set_table_entry
from engine_ext.cli.drill.faults import FAULTS, add, table_names

from rig.engines import BLOCK_SIZE, Traffic, chosen_logprobs, generate, greedy, start
from rig.faults import PROMPTS
from rig.outcomes import assert_caught, assert_changes_the_victim


def test_unguarded_faults_change_the_victims_logits(tiny, subtests):
    with start(tiny(), {"guard": "off"}) as llm:
        for name, fault in FAULTS.items():
            if not name.endswith(("flipped_bit", "row")):  # So little may change less than rounding does.
                with subtests.test(name):
                    assert_changes_the_victim(llm, fault.scenario)


@pytest.mark.parametrize(
    "asynchronous", [False, pytest.param(True, marks=pytest.mark.interpreted)], ids=["sync", "async"], scope="class"
)
class TestAbort:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, tiny, asynchronous):
        with start(tiny(), {"guard": "abort"}, async_scheduling=asynchronous) as llm:
            yield llm

    @pytest.mark.parametrize("name", FAULTS)
    def test_fault_is_stopped(self, llm, log, name):
        is_sampled = name.endswith(("flipped_bit", "anothers_layer"))
        if os.environ.get("TRITON_INTERPRET") and FAULTS[name].rule in ("checksum", "overwrite") and not is_sampled:
            pytest.skip("the interpreter is slow, and these differ only in their bytes")
        assert_caught(llm, log, *FAULTS[name])

    def test_hit_on_a_block_computed_from_a_bad_read_is_stopped_too(self, llm, log):
        """The follower's own blocks pass every rule; one of them was written while the writer read a wrong block."""
        assert llm.reset_prefix_cache()
        traffic, prompt = Traffic(llm), [*PROMPTS["victim"], *PROMPTS["newcomer"]] * 2
        traffic.add("writer", prompt, greedy(2))
        traffic.step()  # The first chunk of its prompt.
        llm.collective_rpc(set_table_entry, args=(traffic.ids["writer"], 0, 0, 0))
        traffic.add("follower", prompt, greedy(2))
        traffic.add("early_sharer", prompt[: 2 * BLOCK_SIZE + 1], greedy(2))
        reasons = {name: (output.finish_reason, len(output.token_ids)) for name, output in traffic.finish().items()}
        assert reasons == {"writer": ("error", 0), "follower": ("error", 0), "early_sharer": ("length", 2)}
        assert f"request {traffic.ids['follower']} holds a block that a stopped request wrote" in log.text
        assert generate(llm, prompt, greedy(2)).num_cached_tokens <= 8 * BLOCK_SIZE

    def test_missing_verdict_is_a_failure(self, llm, log):
        def lose_one_verdict(worker):
            def once(grammar_output):
                del worker.sample_tokens
                return worker.model_runner.sample_tokens(grammar_output)

            worker.sample_tokens = once

        llm.collective_rpc(lose_one_verdict)
        traffic = Traffic(llm)
        add(traffic, "victim")
        output = traffic.finish()["victim"]
        assert (output.finish_reason, list(output.token_ids)) == ("error", [])
        assert "'no verdict' on rank 0" in log.text


@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"], scope="class")
class TestRecompute:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, tiny, asynchronous):
        with start(tiny(), async_scheduling=asynchronous) as llm:
            yield llm

    @pytest.mark.parametrize("name", FAULTS)
    def test_request_gets_the_clean_runs_answer_unless_it_may_have_returned_a_wrong_token(self, llm, log, name):
        assert_caught(llm, log, *FAULTS[name])

    def test_overwrite_by_a_block_that_begins_alike_is_stopped_in_its_step(self, llm, log):
        """Two users' blocks may share all but their last token, as under one system prompt."""
        assert llm.reset_prefix_cache()
        traffic = Traffic(llm)
        prompt = PROMPTS["victim"]
        traffic.add("victim", prompt, greedy(8))
        traffic.add("neighbour", [*prompt[: BLOCK_SIZE - 1], *PROMPTS["neighbour"]], greedy(8))
        traffic.step(3)
        block_ids = [traffic.blocks(name)[0].block_id for name in ("victim", "neighbour")]
        llm.collective_rpc(change_bytes, args=("replaced", 0, *block_ids))
        assert traffic.finish()["victim"].finish_reason == "length"
        assert "broke rule 'overwrite'" in log.text

    def test_fault_that_persists_ends_in_an_abort(self, llm, log):
        traffic = Traffic(llm)
        victim = add(traffic, "victim", "bystander")
        while not victim.is_finished():
            traffic.step()
            if victim.status.name == "RUNNING" and victim.num_output_tokens >= 2:
                llm.collective_rpc(set_table_entry, args=(victim.request_id, 0, 0, 0))
        reasons = {name: output.finish_reason for name, output in traffic.finish().items()}
        assert (reasons, victim.num_preemptions) == ({"victim": "error", "bystander": "length"}, 1)
        assert log.text.count("broke rule 'owner'") == 2
        assert not traffic.has_leaked()

    def test_prompt_logprobs_come_once_and_from_the_rebuilt_cache(self, llm, log):
        prompt, params = [*PROMPTS["victim"], *PROMPTS["newcomer"]] * 2, greedy(2, prompt_logprobs=0)
        clean = generate(llm, prompt, params)
        request_id = llm.llm_engine.add_request("victim", {"prompt_token_ids": prompt}, params)
        llm.llm_engine.step()  # The first chunk of its prompt.
        llm.collective_rpc(set_table_entry, args=(request_id, 0, 0, 0))
        while not (results := [result for result in llm.llm_engine.step() if result.finished]):
            pass
        assert "broke rule 'owner'" in log.text
        ours, theirs = (chosen_logprobs(prompt[1:], result.prompt_logprobs[1:]) for result in (results[0], clean))
        assert torch.equal(ours, theirs)


def test_without_checksums_changed_bytes_pass_and_start_up_says_so(tiny, log):
    with start(tiny(), {"checksums": False}) as llm:
        assert "it does not check the bytes in a block\n" in log.text
        assert_changes_the_victim(llm, FAULTS["cached_page_is_zeroed"].scenario)


def test_block_freed_early_is_not_freed_again_when_the_window_passes_it(tiny):
    with start(tiny("windowed_moe")) as llm:
        traffic = Traffic(llm)
        traffic.add("victim", PROMPTS["victim"][:30], greedy(40))
        traffic.step()
        traffic.block_pool.free_blocks(traffic.blocks("victim")[:1])
        assert traffic.finish()["victim"].finish_reason == "length"  # Nobody else was given the block.
        assert not traffic.has_leaked()


def test_log_mode_reports_once_and_stops_nothing(tiny, log):
    with start(tiny(), {"guard": "log"}) as llm:
        log.clear()
        assert_changes_the_victim(llm, partial(table_names, "null"))
    (message,) = log.messages
    assert re.match(r"Cache guard \(log\): request victim\S* broke rule 'owner' on rank 0, at block 0 ", message)


def test_guard_works_alone(tiny, log):
    with start(tiny(), quantization="snug_guard") as llm:
        assert "experts: as in the checkpoint" in log.text
        assert "cache:   bfloat16" in log.text
        log.clear()
        assert_caught(llm, log, *FAULTS["page_freed_early"])
