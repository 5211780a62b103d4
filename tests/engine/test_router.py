"""`snug pools`: two servers behind the real vllm-router, through an OpenAI client."""

import contextlib
import json
import math
import random
import re
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import httpx
import pytest
from transformers import AutoConfig

import rig
from rig.engines import on_the_cpu
from rig.faults import FAULTY_SEED, FAULTY_TOKEN
from rig.models.checkpoints import GRANITE, SMOL
from rig.servers import PROGRAMS, free_port, route, samples_of, serve, serve_pools

pytestmark = [pytest.mark.slow, on_the_cpu]  # The two pools would need a GPU each.

BLOCK_SIZE = 64
COMPUTED = "vllm:prompt_tokens_by_source_total local_compute"
RECEIVED = "vllm:prompt_tokens_by_source_total external_kv_transfer"
VERIFIED = "vllm:snug_handoff_pages_verified_total"
VIOLATIONS = "vllm:snug_violations_total"
# Tiny pools start while Granite's still run, and by default each would take 2 GiB more.
SMALL = ("--tokenizer", SMOL, "--kv-cache-memory-bytes", str(64 << 20))


class Pools(NamedTuple):
    client: Any  # Of the router.
    prefill_url: str
    decode_url: str


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pools")
    flags = ("--max-model-len", "1024", "--kv-cache-memory-bytes", str(512 << 20))
    with serve_pools(folder, GRANITE, *flags) as (client, prefill_url, decode_url):
        yield Pools(client, prefill_url, decode_url)


def counts(url):
    """A server's metrics by name, followed by the label `source` where they have it."""
    totals = Counter()
    for sample in samples_of(url):
        source = sample.labels.get("source")
        key = f"{sample.name} {source}" if source else sample.name
        totals[key] += sample.value
    return totals


def assert_gives(reply, status, text):
    assert reply.status_code == status, reply.text
    assert text in reply.text


def bf16_bytes_per_token(model):
    config = AutoConfig.from_pretrained(model)
    head_size = config.hidden_size // config.num_attention_heads
    num_values = config.num_hidden_layers * config.num_key_value_heads * 2 * head_size  # Of keys and values.
    return 2 * num_values


def test_answer_streams_from_blocks_that_were_sent_at_half_size_and_not_recomputed(pools):
    story = "My dog is called Biscuit. " + " ".join(f"On day {day} we walked {day + 2} miles." for day in range(1, 9))
    messages = [{"role": "user", "content": f"{story} What is my dog called?"}]
    options = {"temperature": 0, "max_tokens": 16, "stream": True, "stream_options": {"include_usage": True}}
    before = counts(pools.decode_url)
    *chunks, usage_chunk = pools.client.chat.completions.create(model=GRANITE, messages=messages, **options)
    assert len(chunks) > 3
    assert "Biscuit" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    added = counts(pools.decode_url) - before
    num_tokens = usage_chunk.usage.prompt_tokens
    num_blocks = math.ceil(num_tokens / BLOCK_SIZE)
    assert added[COMPUTED] == 0
    assert added[RECEIVED] == num_tokens
    assert added[VERIFIED] == num_blocks
    assert added["vllm:nixl_bytes_transferred_sum"] == num_blocks * BLOCK_SIZE * bf16_bytes_per_token(GRANITE) / 2


def test_sixteen_clients_raise_no_alarm(pools):
    """They share prefixes, and a quarter of them hang up."""

    def ask(seed):
        rng = random.Random(seed)
        shared_prefix = random.Random(seed % 2).choices(range(20, 250), k=rng.randint(1, 140))
        prompt = shared_prefix + [300 + seed] * rng.randint(1, 9)
        options = {"max_tokens": 8, "stream": True, "extra_body": {"ignore_eos": True}}
        with pools.client.completions.create(model=GRANITE, prompt=prompt, **options) as stream:
            if seed % 4 == 0:
                return "hung up"
            *_, last_chunk = stream
            return last_chunk.choices[0].finish_reason

    before = counts(pools.decode_url)
    with ThreadPoolExecutor(16) as clients:
        assert Counter(clients.map(ask, range(32))) == {"length": 24, "hung up": 8}
    added = counts(pools.decode_url) - before
    assert added[COMPUTED] == 0
    assert added[VERIFIED] >= 24
    assert counts(pools.prefill_url)[VIOLATIONS] == 0
    assert counts(pools.decode_url)[VIOLATIONS] == 0


def test_several_samples_and_several_prompts_pass_the_router(pools):
    complete = pools.client.completions.create
    samples = complete(model=GRANITE, prompt="The capital of France is", n=3, max_tokens=2, temperature=0.1)
    assert [choice.finish_reason for choice in samples.choices] == ["length"] * 3
    both = complete(model=GRANITE, prompt=["1, 2, 3, 4, 5,", "a, b, c, d, e,"], max_tokens=2, temperature=0)
    assert [choice.text.strip(" ,") for choice in both.choices] == ["6", "f"]


def test_router_drops_a_clients_parameters_and_the_pool_refuses_another_prompts(pools):
    def post(url, body):
        return httpx.post(f"{url}/v1/completions", json=body)

    secret = {"model": GRANITE, "prompt": "My password is swordfish. " * 3, "max_tokens": 1, "temperature": 0}
    staged = post(pools.prefill_url, secret | {"kv_transfer_params": {"do_remote_decode": True}})
    stolen = {"kv_transfer_params": staged.json()["kv_transfer_params"]}

    request = {"model": GRANITE, "prompt": "1, 2, 3, 4, 5,", "max_tokens": 2, "temperature": 0}
    assert pools.client.completions.create(**request, extra_body=stolen).choices[0].text == " 6"
    recomputed = post(pools.decode_url, request | stolen).json()
    assert recomputed["choices"][0]["text"] == " 6"
    assert_gives(post(pools.prefill_url, request | stolen), 500, "give it to the router as --prefill")
    assert counts(pools.decode_url)[VIOLATIONS] == 1


def test_script_stops_when_a_pool_does(tiny):
    command = [PROGRAMS / "snug", "pools", tiny(), "--port", free_port(5), "--decode", "--block-size 8", *SMALL]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "A decode pool does not support --block-size 8" in result.stdout + result.stderr
    assert result.stderr.count("The decode pool has stopped") == 1


def test_script_gives_each_pool_only_the_options_that_it_can_use(tiny, tmp_path):
    model = tiny()
    options = '{"snug": {"group_size": 64, "staging_tokens": 1024}}'
    with serve_pools(tmp_path, model, *SMALL, "--additional-config", options) as (client, *_):
        assert client.completions.create(model=model, prompt=[5, 6, 7], max_tokens=1).usage.completion_tokens == 1
    assert "INT4 in groups of 64" in (tmp_path / "pools.log").read_text()


def serve_faulty_pool(folder, model, role):
    pool_folder = folder / role
    pool_folder.mkdir()
    flags = ("--quantization", "snug", "--additional-config", json.dumps({"snug": {"role": role, "guard": "abort"}}))
    side_channel = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": free_port()}
    return serve(pool_folder, model, *flags, *SMALL, "--worker-cls", "rig.faults.FaultyWorker", **side_channel)


def health_check_flags_in_the_manual():
    manual = (rig.CLONE / "docs" / "pools.md").read_text()
    return re.search(r"--health-check-interval-secs \d+", manual).group().split()


def test_each_failure_of_a_pool_reaches_the_client_with_its_cause(tiny, tmp_path):
    def complete(client, **fields):
        request = {"model": tiny(), "prompt": [5, 6, 7], "max_tokens": 8, "ignore_eos": True} | fields
        return httpx.post(f"{client.base_url}completions", json=request, timeout=60)

    with serve_faulty_pool(tmp_path, tiny(), "decode") as decode, contextlib.ExitStack() as prefill_process:
        prefill = prefill_process.enter_context(serve_faulty_pool(tmp_path, tiny(), "prefill"))
        with route(tmp_path, prefill, decode, *health_check_flags_in_the_manual()) as router:
            assert_gives(complete(router), 200, '"finish_reason":"length"')
            # The guard stops the first of these in the decode pool, and the second in the prefill pool.
            assert_gives(complete(router, seed=FAULTY_SEED), 503, "The cache guard stopped")
            assert_gives(complete(router, prompt=[5, FAULTY_TOKEN]), 500, "The cache guard stopped")

            staged = complete(prefill, max_tokens=1, kv_transfer_params={"do_remote_decode": True})
            prefill_process.close()
            unread = complete(decode, kv_transfer_params=staged.json()["kv_transfer_params"])
            assert_gives(unread, 503, "could not be read from the prefill pool")

            # The router gives 500 until its health checks have found the prefill pool gone.
            deadline = time.monotonic() + 60
            reply = complete(router)
            while reply.status_code == 500 and time.monotonic() < deadline:
                assert_gives(reply, 500, "Prefill request to http://127.0.0.1")
                time.sleep(0.5)
                reply = complete(router)
            assert_gives(reply, 503, "0 prefill")
