"""`vllm serve`, through an OpenAI client."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import openai
import psutil
import pytest
import yaml

import rig
from rig.dashboard import queries
from rig.faults import FAULTY_SEED, FLIPPED_SEED, LASTING_SEED
from rig.models.checkpoints import GRANITE, SMOL
from rig.servers import samples_of, serve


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

    def test_metrics_say_what_runs_and_have_all_that_the_dashboard_shows(self, client):
        samples = samples_of(client.base_url)
        (info,) = (sample for sample in samples if sample.name == "vllm:snug_info")
        expected = {"version": version("vllm-snug"), "guard": "recompute", "experts": "int4_g32", "cache": "fp8_e4m3"}
        expected |= {"model_name": GRANITE, "calibration": "fit", "self_check": "passed"}
        assert info.value == 1
        assert expected.items() <= info.labels.items()
        assert len(info.labels["calibration_digest"]) == 8
        assert set(re.findall(r"vllm:\w+", " ".join(queries()))) <= {sample.name for sample in samples}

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


FAULTY = ("--quantization", "snug", "--worker-cls", "rig.faults.FaultyWorker", "--max-model-len", "256")
SECRET, LONG = "My password is swordfish. Count to twenty.", {"model": SMOL, "extra_body": {"min_tokens": 10}}


def metrics_of(client):
    """Each of the guard's series, by its name and its rule."""
    samples = [sample for sample in samples_of(client.base_url) if re.match("vllm:snug_(?!info)", sample.name)]
    assert {(sample.labels["model_name"], sample.labels["engine"]) for sample in samples} == {(SMOL, "0")}
    return {" ".join(filter(None, [sample.name, sample.labels.get("rule")])): sample.value for sample in samples}


@pytest.mark.slow
def test_stopped_request_gets_a_503_or_an_error_event_and_the_server_serves_on(tmp_path):
    options = json.dumps({"snug": {"guard": "abort"}})
    with serve(tmp_path, SMOL, *FAULTY, "--additional-config", options) as client, ThreadPoolExecutor() as pool:
        before = metrics_of(client)
        bystander = pool.submit(answer, client, "What is the capital of France?", max_tokens=40, **LONG)
        with pytest.raises(openai.InternalServerError, match="cache guard") as failure:
            chat(client, SECRET, seed=FAULTY_SEED, **LONG)
        assert failure.value.status_code == 503

        pieces = []
        with pytest.raises(openai.APIError, match="cache guard"):
            pieces.extend(chat(client, SECRET, seed=FAULTY_SEED, stream=True, **LONG))
        streamed = "".join(piece.choices[0].delta.content for piece in pieces)
        assert streamed == answer(client, SECRET, model=SMOL, max_tokens=3)
        assert "Paris" in bystander.result()
        after = metrics_of(client)
    log = (tmp_path / "server.log").read_text()
    assert log.count("broke rule 'owner' on rank 0, at block 0 ") == 2
    assert "swordfish" not in log
    assert "KV fetch" not in log  # The counts ride beside those, and must not be taken for them.

    # An alert needs each series to exist before its first increase.
    rules = yaml.safe_load((rig.CLONE / "docs" / "alerts.yml").read_bytes())["groups"][0]["rules"]
    alerted = {name for rule in rules for name in re.findall(r"vllm:snug\w+", rule["expr"])}
    assert alerted <= {name.split()[0] for name, value in before.items() if value == 0}
    changed = {name: value for name, value in after.items() if value != before[name]}
    assert changed.pop("vllm:snug_pages_checked_total") > 20
    assert changed.pop("vllm:snug_pages_checksummed_total") >= 1
    assert changed == {"vllm:snug_violations_total owner": 2, "vllm:snug_requests_aborted_total": 2}


@pytest.mark.slow
def test_recomputed_stream_neither_repeats_nor_loses_a_token(tmp_path):
    with serve(tmp_path, SMOL, *FAULTY) as client:

        def streamed(seed):
            prompt = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25,"
            chunks = client.completions.create(
                model=SMOL, prompt=prompt, temperature=0, max_tokens=12, logprobs=0, seed=seed, stream=True
            )
            choices = [chunk.choices[0] for chunk in chunks]
            return "".join(c.text for c in choices), [value for c in choices for value in c.logprobs.token_logprobs]

        (text, logprobs), (clean_text, clean_logprobs) = streamed(FAULTY_SEED), streamed(0)
        assert text == clean_text == " 26, 27, 28,"
        assert logprobs == pytest.approx(clean_logprobs, abs=0.02)
        with pytest.raises(openai.APIError, match="cache guard"):
            streamed(LASTING_SEED)
        with pytest.raises(openai.APIError, match="cache guard"):
            streamed(FLIPPED_SEED)
        found = metrics_of(client)
    counts = (
        "violations_total owner",
        "violations_total checksum",
        "requests_recomputed_total",
        "requests_aborted_total",
    )
    assert [found[f"vllm:snug_{name}"] for name in counts] == [3, 1, 2, 2]


@pytest.mark.slow
@pytest.mark.two_ranks
def test_killed_worker_ends_requests_with_errors(tmp_path, tiny):
    flags = ("--quantization", "snug", "--tensor-parallel-size", "2", "--tokenizer", SMOL, "--served-model-name", SMOL)
    with serve(tmp_path, tiny(), *flags) as client:
        (worker,) = (child for child in psutil.Process().children(True) if "Worker_TP1" in " ".join(child.cmdline()))
        options = {"model": SMOL, "prompt": [5, 6, 7], "max_tokens": 500, "stream": True, "timeout": 120}
        streams = [client.completions.create(**options, extra_body={"ignore_eos": True}) for _ in range(4)]
        for stream in streams:
            next(stream)
        worker.kill()
        for stream in streams:
            with pytest.raises(openai.APIError, match="server had an error"):
                list(stream)
