"""No response ends as a success after a bit of its cache has flipped, and a sound one is as without the guard."""

import asyncio

import pytest
from vllm import PoolingParams, SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.engine.protocol import StreamingInput
from vllm.exceptions import RetryableRequestError
from vllm.inputs import tokens_input
from vllm.sampling_params import RepetitionDetectionParams, RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from engine_ext.cli.drill.damage import change_bytes

import rig
from rig.engines import TINY, Traffic, greedy, start
from rig.faults import FLIPPED_SEED
from rig.models.checkpoints import SMOL

WITH_TEXT = {"worker_cls": "rig.faults.FaultyWorker", "tokenizer": SMOL, "skip_tokenizer_init": False}
PROMPT = "A prompt that is long enough to fill more than the first block of the cache, which has sixteen slots."
STOPPED = ("error", "snug_cache_guard")
KINDS = ("length", "stop_token", "stop_string", "stop_string_at_the_length", "repetition")


@pytest.fixture(scope="module")
def model(tiny):
    return tiny(vocab_size=49152)


def tokens_of(length):
    """None is the token at which the faulty worker breaks a block table."""
    return [20 + 7 * position % 200 for position in range(length)]


def params(kind, answer, **options):
    """Ends `answer` at its seventh token, in this way."""
    stop_string = answer.text[-len(answer.logprobs[-1][answer.token_ids[-1]].decoded_token) - 1 :]
    endings = {
        "length": {"max_tokens": 7},
        "stop_token": {"stop_token_ids": answer.token_ids[-1:]},
        "stop_string": {"stop": stop_string},
        "stop_string_at_the_length": {"stop": stop_string, "max_tokens": 7},
        "repetition": {"allowed_token_ids": [300], "repetition_detection": RepetitionDetectionParams(1, min_count=7)},
    }
    return SamplingParams(**{"temperature": 0.01, "max_tokens": 30, "logprobs": 1, "seed": 0} | endings[kind] | options)


def first_answer(llm):
    (result,) = llm.generate(PROMPT, SamplingParams(temperature=0.01, seed=0, max_tokens=7, logprobs=1))
    return result.outputs[0]


def stream(llm, sampling_params):
    """Every output of one request, as a caller sees it."""
    llm.llm_engine.add_request("streamed", PROMPT, sampling_params)
    seen = []
    while llm.llm_engine.has_unfinished_requests():
        for output in llm.llm_engine.step():
            for each in output.outputs:
                logprobs = [sorted((token, value.logprob) for token, value in entry.items()) for entry in each.logprobs]
                reasons = (each.finish_reason, each.stop_reason, output.finished)
                seen.append((each.index, each.text, list(each.token_ids), logprobs, *reasons))
    assert Traffic(llm).finish() == {}
    assert llm.reset_prefix_cache()
    return seen


@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"], scope="class")
class TestGenerate:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, model, asynchronous):
        with start(model, async_scheduling=asynchronous, disable_log_stats=False, **WITH_TEXT) as llm:
            yield llm

    @pytest.fixture(scope="class")
    @classmethod
    def answer(cls, llm):
        return first_answer(llm)

    @pytest.mark.parametrize("kind", KINDS)
    def test_flipped_bit_ends_only_its_own_request_with_an_error(self, llm, answer, log, kind):
        def successes():
            return sum(metric.value for metric in llm.get_metrics() if metric.name == "vllm:request_success")

        assert llm.reset_prefix_cache()
        before = successes()
        sound, flipped = llm.generate(
            [f"Another. {PROMPT}", PROMPT], [params("length", answer), params(kind, answer, seed=FLIPPED_SEED)]
        )
        assert sound.outputs[0].finish_reason == "length"
        assert (flipped.outputs[0].finish_reason, flipped.outputs[0].stop_reason) == STOPPED
        assert len(flipped.outputs[0].token_ids) == 7
        assert log.text.count("broke rule 'checksum'") == 1
        assert successes() - before <= 2  # vLLM counts an error among them, but no request twice.
        (retry,) = llm.generate(PROMPT, params(kind, answer))
        assert (retry.num_cached_tokens, len(retry.outputs[0].token_ids)) == (0, 7)
        assert retry.outputs[0].finish_reason in ("length", "stop", "repetition")

    def test_request_that_is_aborted_while_it_is_held_gives_nothing(self, llm, answer):
        engine = llm.llm_engine
        engine.add_request("held", PROMPT, params("length", answer, output_kind=RequestOutputKind.FINAL_ONLY))
        while not engine.output_processor.held:
            assert not engine.step()
        engine.abort_request(["held"])
        traffic = Traffic(llm)
        assert traffic.finish() == {}
        assert not engine.output_processor.held
        assert not traffic.has_leaked()

    def test_request_for_one_token_is_cleared_in_the_step_that_makes_it(self, llm):
        traffic = Traffic(llm)
        request = traffic.add("brief", tokens_of(40), greedy(1))
        while not request.is_finished():
            traffic.step()
        assert traffic.outputs["brief"].finish_reason == "length"
        traffic.finish()

    @pytest.mark.parametrize(("tokens", "finish_reason"), [(1, "length"), (4, "error")])
    def test_flipped_bit_in_an_earlier_chunk_of_the_prompt(self, llm, log, tokens, finish_reason):
        """A request for one token has returned nothing when its audit fails, so it is computed again."""
        assert llm.reset_prefix_cache()
        traffic = Traffic(llm)
        traffic.add("chunked", tokens_of(400), greedy(tokens))
        traffic.step(2)
        flip(traffic, "chunked")
        assert traffic.finish()["chunked"].finish_reason == finish_reason
        assert "broke rule 'checksum'" in log.text

    @pytest.mark.parametrize("release", ["preemption", "abort"])
    def test_flipped_bit_is_found_when_its_block_is_let_go(self, llm, log, release):
        assert llm.reset_prefix_cache()
        traffic = Traffic(llm)
        request = traffic.add("victim", tokens_of(40), greedy(30))
        traffic.step(4)
        flip(traffic, "victim")
        traffic.step(2)
        if release == "preemption":
            traffic.scheduler.running.remove(request)
            traffic.scheduler._preempt_request(request, 0)
            traffic.manager.evict_blocks(set(range(len(traffic.block_pool.blocks))))  # So no hit finds the bit.
        else:
            traffic.engine.abort_request(["victim"])
        assert traffic.finish()["victim"].finish_reason == ("error" if release == "preemption" else None)
        assert "broke rule 'checksum'" in log.text
        assert not any(block.block_hash for block in traffic.block_pool.blocks)


def flip(traffic, name):
    block_id = traffic.blocks(name)[0].block_id
    assert all(traffic.engine.collective_rpc(change_bytes, args=("flipped", traffic.group, block_id, block_id)))


def test_sound_outputs_are_those_of_an_unguarded_engine(model):
    def streams(options):
        with start(model, options, async_scheduling=True, **WITH_TEXT) as llm:
            answer = first_answer(llm)
            variants = [{"output_kind": kind} for kind in RequestOutputKind]
            variants += [{"n": 2, "output_kind": RequestOutputKind.FINAL_ONLY}, {"include_stop_str_in_output": True}]
            return [stream(llm, params(kind, answer, **variant)) for kind in KINDS for variant in variants]

    guarded = streams({})
    assert guarded == streams({"guard": "off"})
    assert {outputs[-1][4] for outputs in guarded} == {"length", "stop", "repetition"}


def test_flipped_bit_is_found_when_the_window_leaves_its_block(tiny, log):
    with start(tiny("windowed_moe")) as llm:
        traffic = Traffic(llm)
        traffic.add("victim", tokens_of(20), greedy(200))
        traffic.step(2)
        flip(traffic, "victim")
        output = traffic.finish()["victim"]
        window = traffic.groups[traffic.group].window
    assert output.finish_reason == "error"
    assert window - 20 < len(output.token_ids) <= window


def test_scrub_stops_a_long_answer_early(tiny):
    with start(tiny(), {"scrub_seconds": 1e-6}) as llm:
        traffic = Traffic(llm)
        traffic.add("victim", tokens_of(40), greedy(200))
        traffic.step(4)
        flip(traffic, "victim")
        assert len(traffic.finish()["victim"].token_ids) <= 4


def test_embedding_is_computed_again_after_a_flipped_bit(model, log):
    with start(model, runner="pooling", convert="embed", **WITH_TEXT) as llm:
        prompt = tokens_input(tokens_of(400))
        (clean,) = llm.encode(prompt, pooling_task="embed")
        assert llm.reset_prefix_cache()
        traffic = Traffic(llm)
        traffic.ids["victim"] = llm.llm_engine.add_request("victim", prompt, PoolingParams(task="embed"))
        traffic.step(2)
        flip(traffic, "victim")
        while not (outputs := llm.llm_engine.step()):
            pass
    assert "broke rule 'checksum'" in log.text
    assert outputs[0].outputs.data.equal(clean.outputs.data)


@pytest.mark.slow
def test_async_engine_raises_in_place_of_the_ending(model, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(rig.TESTS))
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")

    async def run():
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model, quantization="snug", **TINY | WITH_TEXT))

        async def last(prompt, sampling_params):
            await engine.reset_prefix_cache()
            return [output async for output in engine.generate(prompt, sampling_params, "request")][-1]

        async def turns():
            for _ in range(2):
                yield StreamingInput(PROMPT)

        try:
            answer = (await last(PROMPT, SamplingParams(temperature=0.01, seed=0, max_tokens=7, logprobs=1))).outputs[0]
            for kind in KINDS:
                assert len((await last(PROMPT, params(kind, answer))).outputs[0].token_ids) == 7
                with pytest.raises(RetryableRequestError, match="cache guard"):
                    await last(PROMPT, params(kind, answer, seed=FLIPPED_SEED))
            assert (await last(turns(), params("length", answer))).finished
            with pytest.raises(RetryableRequestError, match="cache guard"):
                await last(turns(), params("length", answer, seed=FLIPPED_SEED))
            assert not engine.output_processor.has_unfinished_requests()
        finally:
            engine.shutdown()

    asyncio.run(run())
