"""`vllm serve`, through an OpenAI client."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from checkpoints import GRANITE, SMOL
from faults import FAULTY_SEED
from servers import serve


def chat(client, text, model=GRANITE, **options):
    options = {"temperature": 0, "max_tokens": 12} | options
    return client.chat.completions.create(model=model, messages=[{"role": "user", "content": text}], **options)


def answer(client, text, **options):
    return chat(client, text, **options).choices[0].message.content


@pytest.mark.parametrize(
    "flags",
    [(), pytest.param(("--tensor-parallel-size", "2"), marks=[pytest.mark.two_ranks, pytest.mark.slow])],
    ids=["one_rank", "two_ranks"],
    scope="class",
)
class TestGranite:
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, tmp_path_factory, flags):
        folder = tmp_path_factory.mktemp("granite")
        with serve(folder, GRANITE, "--quantization", "snug", *flags) as client:
            yield client
        log = (folder / "server.log").read_text()
        assert log.count("experts: INT4 in groups of 32") == 1
        assert "Cache guard" not in log

    def test_answers_plainly_and_in_a_stream(self, client):
        question = "What is the capital of France?"
        assert "Paris" in answer(client, question)
        pieces = [chunk.choices[0].delta.content or "" for chunk in chat(client, question, stream=True)]
        assert len(pieces) > 3
        assert "Paris" in "".join(pieces)

    def test_seed_repeats_a_sample(self, client):
        options = {"temperature": 1.2, "top_p": 0.95, "extra_body": {"top_k": 50, "min_p": 0.01}}
        stories = [answer(client, "Begin a story.", seed=seed, **options) for seed in (0, 1, 1, 2)]
        assert stories[1] == stories[2] != stories[3]

    def test_sampling_options_take_effect(self, client):
        def complete(**options):
            options = {"prompt": "red, blue, " * 5 + "red, blue,", "temperature": 0, "max_tokens": 6} | options
            return client.completions.create(model=GRANITE, **options)

        assert complete().choices[0].text.startswith(" red, blue")
        assert not complete(extra_body={"repetition_penalty": 3}).choices[0].text.startswith(" red, blue")
        assert complete(stop="blue").choices[0].finish_reason == "stop"
        assert len({choice.text for choice in complete(n=3, temperature=2, seed=0).choices}) > 1
        end_of_text = {"logit_bias": {"0": 100}}
        assert complete(**end_of_text).usage.completion_tokens == 1
        assert complete(**end_of_text, extra_body={"min_tokens": 3}).usage.completion_tokens == 4

    def test_logprobs_and_prompt_logprobs_agree(self, client):
        options = {"model": GRANITE, "prompt": "The capital of France is", "temperature": 0, "logprobs": 3}
        first = client.completions.create(max_tokens=1, **options).choices[0]
        assert 0.3 < sum(map(math.exp, first.logprobs.top_logprobs[0].values())) <= 1
        options["prompt"] += first.text
        second = client.completions.create(max_tokens=1, extra_body={"prompt_logprobs": 0}, **options).choices[0]
        (scored,) = second.prompt_logprobs[-1].values()
        assert scored["logprob"] == pytest.approx(first.logprobs.token_logprobs[0], abs=0.1)

    def test_output_follows_a_json_schema(self, client):
        properties = {"capital": {"enum": ["Rome", "Paris", "Oslo"]}, "in_europe": {"type": "boolean"}}
        schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        form = {"type": "json_schema", "json_schema": {"name": "country", "schema": schema}}
        text = answer(client, "Describe France in JSON.", response_format=form, max_tokens=60)
        assert json.loads(text) == {"capital": "Paris", "in_europe": True}


def test_stopped_request_gets_a_503_or_an_error_event_and_the_server_serves_on(tmp_path):
    flags = ("--quantization", "snug", "--worker-cls", "faults.FaultyWorker", "--max-model-len", "256")
    secret, options = "My password is swordfish. Count to twenty.", {"model": SMOL, "extra_body": {"min_tokens": 10}}
    with serve(tmp_path, SMOL, *flags) as client, ThreadPoolExecutor() as pool:
        bystander = pool.submit(answer, client, "What is the capital of France?", max_tokens=40, **options)
        with pytest.raises(openai.InternalServerError, match="cache guard") as failure:
            chat(client, secret, seed=FAULTY_SEED, **options)
        assert failure.value.status_code == 503

        pieces = []
        with pytest.raises(openai.APIError, match="cache guard"):
            pieces.extend(chat(client, secret, seed=FAULTY_SEED, stream=True, **options))
        streamed = "".join(piece.choices[0].delta.content for piece in pieces)
        assert streamed == answer(client, secret, model=SMOL, max_tokens=3)
        assert "Paris" in bystander.result()
    log = (tmp_path / "server.log").read_text()
    assert log.count("broke rule 'owner' on rank 0, at page 0 ") == 2
    assert "swordfish" not in log
