"""What each offline caller gets for a stopped prompt, and that the rest of its batch is as in a clean run."""

import asyncio
import math
import re

import pytest
import torch
from vllm import SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.exceptions import RetryableRequestError
from vllm.sampling_params import BeamSearchParams
from vllm.v1.engine.async_llm import AsyncLLM

import rig
from rig import summing
from rig.engines import TINY, start
from rig.faults import FAULTY_SEED, FAULTY_TEXT, FAULTY_TOKEN
from rig.models.checkpoints import SMOL

FAULTY = {"worker_cls": "rig.faults.FaultyWorker", "tokenizer": SMOL, "skip_tokenizer_init": False}
BATCH = ["One sound prompt.", f"This is {FAULTY_TEXT} stopped.", "Another sound prompt."]
SOUND_PROMPTS = BATCH[::2]
STOPPED = ("error", "snug_cache_guard")


@pytest.fixture(scope="module")
def model(tiny):
    return tiny(vocab_size=49152)


def reasons(completion):
    return completion.finish_reason, completion.stop_reason


def greedy(**options):
    return SamplingParams(**{"temperature": 0, "max_tokens": 8, "ignore_eos": True} | options)


class TestGenerate:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, model):
        """With the arguments that the docs give for `get_metrics`."""
        manual = (rig.CLONE / "docs" / "operations.md").read_text()
        documented = dict.fromkeys(re.findall(r"(disable_log_stats)=False", manual), False)
        with start(model, {"guard": "abort"}, **FAULTY, **documented) as llm:
            yield llm

    @pytest.mark.parametrize("method", ["generate", "chat", "enqueue", "enqueue_chat"])
    def test_stopped_prompt_has_an_error_for_its_reason(self, llm, method):
        prompts = [[{"role": "user", "content": text}] for text in BATCH] if "chat" in method else BATCH
        results = getattr(llm, method)(prompts, greedy())
        if "enqueue" in method:
            results = llm.wait_for_completion()
        completions = [result.outputs[0] for result in results]
        assert [*map(reasons, completions)] == [("length", None), STOPPED, ("length", None)]
        assert [len(completion.token_ids) for completion in completions] == [8, 0, 8]

    def test_stop_beside_a_request_with_logprobs_keeps_both_requests_logprobs(self, llm):
        params = [greedy(logprobs=1), greedy(logprobs=1, seed=FAULTY_SEED, temperature=1e-2)]
        sound, stopped = (result.outputs[0] for result in llm.generate(SOUND_PROMPTS, params))
        assert (reasons(sound), reasons(stopped)) == (("length", None), STOPPED)
        for completion, count in ((sound, 8), (stopped, 3)):
            assert len(completion.token_ids) == count
            assert all(token in entry for token, entry in zip(completion.token_ids, completion.logprobs, strict=True))

    def test_each_sample_has_its_own_reason(self, llm):
        """The second sample's seed is one more than the request's."""
        (result,) = llm.generate(BATCH[0], greedy(n=2, temperature=1, seed=FAULTY_SEED - 1))
        assert [*map(reasons, result.outputs)] == [("length", None), STOPPED]

    def test_beam_search_ends_only_the_stopped_prompts_search(self, llm):
        params = BeamSearchParams(beam_width=2, max_tokens=3, ignore_eos=True)
        first, stopped, last = llm.beam_search([{"prompt": text} for text in BATCH], params)
        assert {reasons(beam) for beam in stopped.sequences} == {STOPPED}
        clean = llm.beam_search([{"prompt": text} for text in SOUND_PROMPTS], params)
        for ours, theirs in zip((first, last), clean, strict=True):
            assert [beam.tokens for beam in ours.sequences] == [beam.tokens for beam in theirs.sequences]
            assert [len(beam.logprobs) for beam in ours.sequences] == [3, 3]
            assert STOPPED not in map(reasons, ours.sequences)

    def test_beam_that_ended_before_the_stop_is_no_result_either(self, llm):
        """The first step offers two tokens: one ends its beam, and the other gets its beam stopped."""
        allowed = [llm.get_tokenizer().eos_token_id, FAULTY_TOKEN]
        params = BeamSearchParams(beam_width=2, max_tokens=3, allowed_token_ids=allowed)
        (result,) = llm.beam_search([{"prompt": BATCH[0]}], params)
        assert {beam.tokens[-1]: reasons(beam) for beam in result.sequences} == dict.fromkeys(allowed, STOPPED)

    def test_metrics_count_the_stop(self, llm):
        def aborted():
            (metric,) = (metric for metric in llm.get_metrics() if metric.name == "vllm:snug_requests_aborted")
            return metric.value

        before = aborted()
        llm.generate(BATCH, greedy())
        assert aborted() == before + 1


def assert_only_the_middle_has_an_error(results):
    assert [result.error and result.error.code for result in results] == [None, "snug_cache_guard", None]
    assert results[1].error.retryable


def assert_stopped_pairs_score_nan(llm):
    results = llm.score("A query.", BATCH)
    assert math.isnan(results[1].outputs.score)
    assert_only_the_middle_has_an_error(results)
    clean = [result.outputs.score for result in llm.score("A query.", SOUND_PROMPTS)]
    assert [result.outputs.score for result in results[::2]] == pytest.approx(clean, abs=0.02)
    assert all(math.isnan(result.outputs.score) for result in llm.score(BATCH[1], SOUND_PROMPTS))


class TestEmbed:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, model):
        with start(model, **FAULTY, runner="pooling", convert="embed") as llm:
            yield llm

    def test_stopped_prompt_has_an_empty_embedding(self, llm):
        results = llm.embed(BATCH)
        assert_only_the_middle_has_an_error(results)
        assert [len(result.outputs.embedding) for result in results] == [128, 0, 128]

    def test_stopped_prompt_has_an_empty_encoding(self, llm):
        results = llm.encode(BATCH, pooling_task="embed")
        assert_only_the_middle_has_an_error(results)
        assert [len(result.outputs.data) for result in results] == [128, 0, 128]

    def test_stopped_pair_has_no_cosine_score(self, llm):
        assert_stopped_pairs_score_nan(llm)


def test_cross_encoder_gives_a_stopped_prompt_no_class_and_no_score(tiny):
    def add_head(tensors):
        tensors["score.weight"] = torch.randn(1, 128, dtype=torch.bfloat16) / 10

    model = tiny(vocab_size=49152, num_labels=1, edit=add_head)
    with start(model, **FAULTY, runner="pooling", convert="classify") as llm:
        results = llm.classify(BATCH)
        assert_only_the_middle_has_an_error(results)
        assert [len(result.outputs.probs) for result in results] == [1, 0, 1]
        assert_stopped_pairs_score_nan(llm)


def test_late_interaction_gives_a_stopped_pair_no_score(model):
    with start(model, **FAULTY, runner="pooling", convert="embed", pooler_config={"task": "token_embed"}) as llm:
        assert_only_the_middle_has_an_error(llm.encode(BATCH, pooling_task="token_embed"))
        assert_stopped_pairs_score_nan(llm)


def test_plugin_makes_no_result_of_a_stopped_part(model, tmp_path, monkeypatch):
    summing.install(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with start(model, **FAULTY, runner="pooling", convert="embed", io_processor_plugin="summing") as llm:
        (sound,) = llm.encode({"data": SOUND_PROMPTS}, pooling_task="plugin")
        (stopped,) = llm.encode({"data": BATCH}, pooling_task="plugin")
    assert (type(sound.outputs), sound.error) == (float, None)
    assert stopped.error is not None
    assert (stopped.error.code, len(stopped.outputs.data)) == ("snug_cache_guard", 0)


@pytest.mark.slow
def test_async_engine_raises_for_the_stopped_request_alone(model, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(rig.TESTS))
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")

    async def run():
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model, quantization="snug", **TINY | FAULTY))

        async def last_output(text):
            return [output async for output in engine.generate(text, greedy(logprobs=0), text)][-1]

        try:
            return await asyncio.gather(*map(last_output, BATCH), return_exceptions=True)
        finally:
            engine.shutdown()

    first, stopped, last = asyncio.run(run())
    assert isinstance(stopped, RetryableRequestError)
    assert "cache guard" in str(stopped)
    assert [len(result.outputs[0].logprobs) for result in (first, last)] == [8, 8]
