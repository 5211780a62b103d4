"""What each route of `vllm serve` gives for a stopped request."""

import json
import os
import subprocess
import time

import httpx
import openai
import pytest
import torch

import rig
from rig.faults import FAULTY_SEED, FAULTY_TEXT, FAULTY_TOKEN
from rig.models.checkpoints import SMOL
from rig.servers import PROGRAMS, free_port, serve

FAULTY = ["--quantization", "snug", "--worker-cls", "rig.faults.FaultyWorker", "--tokenizer", SMOL]
FAULTY += ["--served-model-name", "tiny", "--kv-cache-memory-bytes", str(16 << 20)]
FAULTY += ["--additional-config", '{"snug": {"guard": "abort"}}']
CAUSE = "The cache guard stopped this request"
SOUND = "A sound prompt."
STOPPED = f"This is {FAULTY_TEXT} stopped."
SHORT = {"max_tokens": 4}


def chat(text):
    return [{"role": "user", "content": text}]


def tokens(text):
    return [5, FAULTY_TOKEN if text == STOPPED else 6, 7]


# Each route's path, and its body for a prompt.
STREAMING = {
    "completions": ("/v1/completions", lambda text: {"prompt": text, "logprobs": 1, **SHORT}),
    "several_prompts": ("/v1/completions", lambda text: {"prompt": [SOUND, text], "logprobs": 1, **SHORT}),
    "samples": ("/v1/completions", lambda text: {"prompt": text, "n": 3, **SHORT}),
    "chat": ("/v1/chat/completions", lambda text: {"messages": chat(text), **SHORT}),
    "responses": ("/v1/responses", lambda text: {"input": text, "max_output_tokens": 16}),
    "anthropic": ("/v1/messages", lambda text: {"messages": chat(text), **SHORT}),
    "tokens": ("/inference/v1/generate", lambda text: {"token_ids": tokens(text), "sampling_params": SHORT}),
    "sagemaker": ("/invocations", lambda text: {"messages": chat(text), **SHORT}),
}
GENERATING = STREAMING | {
    "beams": ("/v1/completions", lambda text: {"prompt": text, "use_beam_search": True, "n": 2, **SHORT}),
    "chat_beams": ("/v1/chat/completions", lambda text: {"messages": chat(text), "use_beam_search": True, **SHORT}),
    "batch_chat": ("/v1/chat/completions/batch", lambda text: {"messages": [chat(SOUND), chat(text)], **SHORT}),
    "scoring": ("/generative_scoring", lambda text: {"query": "A", "items": [SOUND, text], "label_token_ids": [5, 6]}),
}
SCORING = {
    "pooling": ("/pooling", lambda text: {"input": [SOUND, text]}),
    "score": ("/v1/score", lambda text: {"queries": SOUND, "documents": [SOUND, text]}),
    "rerank": ("/v2/rerank", lambda text: {"query": SOUND, "documents": [SOUND, text]}),
}
EMBEDDING = SCORING | {
    "embeddings": ("/v1/embeddings", lambda text: {"input": [SOUND, text]}),
    "cohere_embed": ("/v2/embed", lambda text: {"texts": [SOUND, text]}),
}
CLASSIFYING = SCORING | {"classify": ("/classify", lambda text: {"input": [SOUND, text]})}


@pytest.fixture(scope="module")
def model(tiny):
    return tiny(vocab_size=49152)


def post(client, route, text, **fields):
    path, body = route
    return httpx.post(str(client.base_url.join(path)), json={"model": "tiny"} | body(text) | fields, timeout=120)


def assert_gives_503(client, route):
    sound = post(client, route, SOUND)
    stopped = post(client, route, STOPPED)
    assert (sound.status_code, stopped.status_code) == (200, 503), (sound.text, stopped.text)
    assert CAUSE in stopped.json()["error"]["message"]


def assert_ends_with_an_error_event(client, route):
    assert CAUSE not in post(client, route, SOUND, stream=True).raise_for_status().text
    lines = post(client, route, STOPPED, stream=True).text.splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
    assert CAUSE in events[-1]["error"]["message"]


class TestGenerate:
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, model, tmp_path_factory):
        folder = tmp_path_factory.mktemp("server")
        with serve(folder, model, *FAULTY, "--enable-scale-out", VLLM_ENABLE_RESPONSES_API_STORE="1") as client:
            yield client.with_options(timeout=30)

    @pytest.mark.parametrize("name", GENERATING)
    def test_route_gives_503(self, client, name):
        assert_gives_503(client, GENERATING[name])

    @pytest.mark.parametrize("name", STREAMING)
    def test_stream_ends_with_an_error_event(self, client, name):
        assert_ends_with_an_error_event(client, STREAMING[name])

    def respond(self, client, **options):
        """Asks for a response that the guard stops after three tokens."""
        options |= {"max_output_tokens": 16, "extra_body": {"seed": FAULTY_SEED}}
        return client.responses.create(model="tiny", input=SOUND, **options)

    def read(self, stream):
        """Returns the failed response with which the stream must end."""
        events = []
        with pytest.raises(openai.APIError, match=CAUSE):
            events.extend(stream)
        assert [event.sequence_number for event in events] == [*range(len(events))]
        assert (events[-1].type, events[-1].response.status) == ("response.failed", "failed")
        return events[-1].response

    @pytest.mark.parametrize("background", [False, True], ids=["foreground", "background"])
    def test_streamed_response_fails_and_is_stored_so(self, client, background):
        response = self.read(self.respond(client, stream=True, background=background))
        stored = client.responses.retrieve(response.id)
        assert (stored.status, stored.error) == ("failed", response.error)
        assert CAUSE in stored.error.message
        if background:
            assert self.read(client.responses.retrieve(response.id, stream=True)) == response

    def test_background_response_fails(self, client):
        response = self.respond(client, background=True)
        deadline = time.monotonic() + 30
        while response.status == "queued" and time.monotonic() < deadline:
            time.sleep(0.1)
            response = client.responses.retrieve(response.id)
        assert response.status == "failed"
        assert CAUSE in response.error.message


def add_head(tensors):
    tensors["score.weight"] = torch.randn(1, 128, dtype=torch.bfloat16) / 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "routes"),
    [
        (["--convert", "embed"], EMBEDDING),
        (["--convert", "embed", "--pooler-config", '{"task": "token_embed"}'], SCORING),
        (["--convert", "classify"], CLASSIFYING),
    ],
    ids=["embed", "late_interaction", "classify"],
)
def test_pooling_routes_give_503(tiny, model, tmp_path, subtests, flags, routes):
    if routes is CLASSIFYING:
        model = tiny(vocab_size=49152, num_labels=1, edit=add_head)
    with serve(tmp_path, model, *FAULTY, "--runner", "pooling", *flags) as client:
        for name, route in routes.items():
            with subtests.test(name):
                assert_gives_503(client, route)


def run_vllm(*arguments, **variables):
    variables |= {"PYTHONPATH": str(rig.TESTS)}
    command = [PROGRAMS / "vllm", *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_batch_file_has_an_error_on_the_stopped_line_alone(model, tmp_path):
    requests = tmp_path / "requests.jsonl"
    results = tmp_path / "results.jsonl"
    path, body = GENERATING["chat"]
    lines = [
        {"custom_id": text, "method": "POST", "url": path, "body": {"model": "tiny"} | body(text)}
        for text in (SOUND, STOPPED)
    ]
    requests.write_text("\n".join(map(json.dumps, lines)))
    run_vllm("run-batch", "-i", requests, "-o", results, "--model", model, *FAULTY).check_returncode()
    found = {line["custom_id"]: line for line in map(json.loads, results.read_text().splitlines())}
    assert [found[text]["response"]["status_code"] for text in (SOUND, STOPPED)] == [200, 503]
    assert CAUSE in found[STOPPED]["error"]["error"]["message"]


class TestRustFrontEnd:
    def test_it_is_refused_where_it_would_hide_the_guards_metrics(self, model):
        address = ("--host", "127.0.0.1", "--port", free_port())
        result = run_vllm("serve", model, *FAULTY, *address, VLLM_USE_RUST_FRONTEND="1")
        assert result.returncode
        assert "Rust front end cannot export the cache guard's metrics" in result.stderr

    @pytest.mark.slow
    def test_without_metrics_it_serves_and_shows_a_stop(self, tmp_path):
        """It takes its tokenizer from the model's own files."""
        flags = (*FAULTY, "--max-model-len", "256", "--disable-log-stats")
        with serve(tmp_path, SMOL, *flags, VLLM_USE_RUST_FRONTEND="1") as client:
            for name in ("completions", "chat", "responses"):
                assert_gives_503(client, GENERATING[name])
            for name in ("completions", "chat"):
                assert_ends_with_an_error_event(client, STREAMING[name])
            assert "event: response.failed" in post(client, STREAMING["responses"], STOPPED, stream=True).text
