"""scripts/serve_pools.py: two servers behind the real vllm-router, through an OpenAI client."""

import contextlib
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from transformers import AutoConfig

import rig
from rig.engines import on_the_cpu
from rig.faults import FAULTY_SEED, FAULTY_TOKEN
from rig.models.checkpoints import GRANITE, SMOL
from rig.servers import POOLS_SCRIPT, free_port, route, samples_of, serve, serve_pools

pytestmark = [pytest.mark.slow, on_the_cpu]  # The two pools would need a GPU each.
BLOCK = 64
COMPUTED, RECEIVED = (
    f"vllm:prompt_tokens_by_source_total {name}" for name in ("local_compute", "external_kv_transfer")
)
VERIFIED = "vllm:snug_handoff_pages_verified_total"
# Tiny pools start while Granite's still run, and by default each would take 2 GiB more.
SMALL = ("--tokenizer", SMOL, "--kv-cache-memory-bytes", str(64 << 20))


def counts(url):
    found = Counter()
    for sample in samples_of(url):
        found[" ".join(filter(None, [sample.name, sample.labels.get("source")]))] += sample.value
    return found


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pools")
    flags = ("--max-model-len", "1024", "--kv-cache-memory-bytes", str(512 << 20))
    with serve_pools(folder, GRANITE, *flags) as (client, prefill, decode):
        yield GRANITE, client, prefill, decode


def test_answer_streams_from_blocks_that_were_sent_at_half_size_and_not_recomputed(pools):
    model, client, _, decode = pools
    story = "My dog is called Biscuit. " + " ".join(f"On day {day} we walked {day + 2} miles." for day in range(1, 9))
    before, messages = counts(decode), [{"role": "user", "content": f"{story} What is my dog called?"}]
    options = {"temperature": 0, "max_tokens": 16, "stream": True, "stream_options": {"include_usage": True}}
    *pieces, last = client.chat.completions.create(model=model, messages=messages, **options)
    assert len(pieces) > 3
    assert "Biscuit" in "".join(piece.choices[0].delta.content or "" for piece in pieces)

    added, tokens, config = counts(decode) - before, last.usage.prompt_tokens, AutoConfig.from_pretrained(model)
    blocks, head = -(-tokens // BLOCK), config.hidden_size // config.num_attention_heads
    bf16_bytes = blocks * BLOCK * config.num_hidden_layers * config.num_key_value_heads * 2 * head * 2
    assert (added[COMPUTED], added[RECEIVED], added[VERIFIED]) == (0, tokens, blocks)
    assert added["vllm:nixl_bytes_transferred_sum"] == bf16_bytes / 2


def test_sixteen_clients_raise_no_alarm(pools):
    """They share prefixes, and a quarter of them hang up."""
    model, client, *urls = pools

    def ask(seed):
        rng = random.Random(seed)
        prompt = random.Random(seed % 2).choices(range(20, 250), k=rng.randint(1, 140)) + [300 + seed] * rng.randint(
            1, 9
        )
        options = {"max_tokens": 8, "stream": True, "extra_body": {"ignore_eos": True}}
        with client.completions.create(model=model, prompt=prompt, **options) as stream:
            return [chunk.choices[0].finish_reason for chunk in stream][-1] if seed % 4 else "length"

    before = counts(urls[1])
    with ThreadPoolExecutor(16) as clients:
        assert set(clients.map(ask, range(32))) == {"length"}
    added = counts(urls[1]) - before
    assert (added[COMPUTED], added[VERIFIED] >= 24) == (0, True)
    assert [counts(url)["vllm:snug_violations_total"] for url in urls] == [0, 0]


def test_several_samples_and_several_prompts_pass_the_router(pools):
    model, client, *_ = pools
    options = {"model": model, "max_tokens": 2, "temperature": 0}
    samples = client.completions.create(prompt="The capital of France is", n=3, **options | {"temperature": 0.1})
    assert [choice.finish_reason for choice in samples.choices] == ["length"] * 3
    both = client.completions.create(prompt=["1, 2, 3, 4, 5,", "a, b, c, d, e,"], **options)
    assert [choice.text.strip(" ,") for choice in both.choices] == ["6", "f"]


def test_router_drops_a_clients_parameters_and_the_pool_refuses_another_prompts(pools):
    model, client, prefill, decode = pools
    request = {"model": model, "prompt": "My password is swordfish. " * 3, "max_tokens": 1, "temperature": 0}
    theirs = httpx.post(f"{prefill}/v1/completions", json=request | {"kv_transfer_params": {"do_remote_decode": True}})
    stolen = {"kv_transfer_params": theirs.json()["kv_transfer_params"]}
    request |= {"prompt": "1, 2, 3, 4, 5,", "max_tokens": 2}
    assert client.completions.create(**request, extra_body=stolen).choices[0].text == " 6"
    direct = httpx.post(f"{decode}/v1/completions", json=request | stolen)
    assert (direct.status_code, "they were made for another" in direct.text) == (503, True)
    misplaced = httpx.post(f"{prefill}/v1/completions", json=request | stolen)
    assert (misplaced.status_code, "give it to the router as --prefill" in misplaced.text) == (500, True)
    assert counts(decode)["vllm:snug_violations_total"] == 1


def test_script_stops_when_a_pool_does(tiny):
    command = [sys.executable, POOLS_SCRIPT, tiny(), "--port", free_port(5), "--decode", "--block-size 8"]
    result = subprocess.run([*command, *SMALL], capture_output=True, text=True)
    assert result.returncode == 1
    assert "A decode pool does not support --block-size 8" in result.stdout + result.stderr
    assert result.stderr.count("The decode pool has stopped") == 1


def test_script_gives_each_pool_only_the_options_that_it_can_use(tiny, tmp_path):
    options = '{"snug": {"group_size": 64, "staging_tokens": 1024}}'
    with serve_pools(tmp_path, model := tiny(), *SMALL, "--additional-config", options) as (client, *_):
        assert client.completions.create(model=model, prompt=[5, 6, 7], max_tokens=1).usage.completion_tokens == 1
    assert "INT4 in groups of 64" in (tmp_path / "pools.log").read_text()


def serve_pool(folder, model, role):
    (folder := folder / role).mkdir()
    flags = ("--quantization", "snug", "--additional-config", json.dumps({"snug": {"role": role}}))
    side_channel = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": free_port()}
    return serve(folder, model, *flags, *SMALL, "--worker-cls", "rig.faults.FaultyWorker", **side_channel)


def test_each_failure_of_a_pool_reaches_the_client_with_its_cause(tiny, tmp_path):
    def complete(client, **fields):
        request = {"model": tiny(), "prompt": [5, 6, 7], "max_tokens": 8, "ignore_eos": True} | fields
        reply = httpx.post(f"{client.base_url}completions", json=request, timeout=60)
        return reply.status_code, reply.text

    def assert_gives(reply, status, cause):
        assert (reply[0], cause in reply[1]) == (status, True), reply

    manual = (rig.CLONE / "docs" / "pools.md").read_text()
    health_checks = re.search(r"--health-check-interval-secs \d+", manual)[0].split()
    with serve_pool(tmp_path, tiny(), "decode") as decode, contextlib.ExitStack() as prefill_process:
        prefill = prefill_process.enter_context(serve_pool(tmp_path, tiny(), "prefill"))
        with route(tmp_path, prefill, decode, *health_checks) as router:
            assert_gives(complete(router), 200, '"finish_reason":"length"')
            assert_gives(complete(router, seed=FAULTY_SEED), 503, "The cache guard stopped")
            assert_gives(complete(router, prompt=[5, FAULTY_TOKEN]), 500, "The cache guard stopped")

            _, staged = complete(prefill, max_tokens=1, kv_transfer_params={"do_remote_decode": True})
            prefill_process.close()
            unread = complete(decode, kv_transfer_params=json.loads(staged)["kv_transfer_params"])
            assert_gives(unread, 503, "could not be read from the prefill pool")

            deadline = time.monotonic() + 60
            while (reply := complete(router))[0] == 500 and time.monotonic() < deadline:
                assert_gives(reply, 500, "Prefill request to http://127.0.0.1")
                time.sleep(0.5)
            assert_gives(reply, 503, "0 prefill")
