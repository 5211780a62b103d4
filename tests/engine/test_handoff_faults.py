"""Handoffs that go wrong, over real NIXL."""

import contextlib
import copy
import itertools
import math
import random
import re
import shutil
import time
from unittest import mock

import pytest
from transformers import AutoTokenizer
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.lora.request import LoRARequest
from vllm.v1.request import RequestStatus

from engine_ext.cli.drill.damage import change_bytes
from engine_ext.handoff.decode import scheduler as decode_scheduler
from engine_ext.handoff.decode.arrival import Arrival

from rig.engines import BLOCK_SIZE, greedy
from rig.handoff_faults import FAULTS, another_prompts_parameters, changed_byte, fresh, one_block_of_many, signed
from rig.models.adapters import rewrite, save_adapter
from rig.models.checkpoints import SMOL, save_tiny
from rig.models.published import MODELS
from rig.pools import (
    Prefiller,
    abort_prompts,
    answer,
    decode,
    expire_leases,
    is_empty,
    pair,
    prefill_with_adapter,
    queue_prompts,
    staging_usage,
    start_pool,
    take_steps,
    take_steps_after,
)

VIOLATIONS = "snug_violations:handoff"
VERIFIED = "snug_handoff_pages_verified"


def hand_over(prefiller, traffic, prompt, **changes):
    """The decode pool's answer, after these changes to the parameters."""
    return answer(traffic, prompt, signed(prefiller.prefill(prompt) | changes))


def suffer(prefiller, traffic, fault, prompt):
    """Returns the victim's result, once a request that ran beside it has ended unharmed."""
    other_prompt = fresh()
    bystander = decode(traffic, "bystander", other_prompt, prefiller.prefill(other_prompt), tokens=40)
    while bystander.status != RequestStatus.RUNNING:
        assert not bystander.is_finished()
        traffic.step()
    traffic.scheduler.guard_counts.clear()
    with fault(prefiller, prompt) as parameters:
        result = answer(traffic, prompt, parameters)
    assert len(traffic.outputs["bystander"].token_ids) == 40
    assert traffic.scheduler.guard_counts[VIOLATIONS] == 1
    assert not traffic.has_leaked()
    prefiller.call(expire_leases)
    assert prefiller.call(is_empty)
    return result


def wait_for_the_read(traffic, name):
    """Steps until NIXL has begun to read from a frozen prefill pool, and sees that the read does not end."""
    request_id = traffic.ids[name]
    receiver = get_kv_transfer_group().connector_worker
    while not receiver._recving_transfers.get(request_id):
        assert name not in traffic.outputs, traffic.outputs[name]
        traffic.step()
    traffic.step(20)
    assert traffic.scheduler.requests[request_id].status == RequestStatus.WAITING_FOR_REMOTE_KVS


def assert_errors(errors, status, cause, count=1):
    assert len(errors) == count
    for error in errors:
        assert error is not None
        assert error.to_exception().status_code == status
        assert cause in error.message


LEFT_OUT = object()
WRONG_VALUES = [LEFT_OUT, None, "x" * 5000, -1, 2**62, 0.5, [], [[]], [[None]], {}, {"a": [1]}, True, "", 0, 3]


def paths_in(value):
    """The keys that lead to each value within this one, at every depth. Of a list, only the first item counts."""
    if isinstance(value, dict):
        keys = list(value)
    elif isinstance(value, list) and value:
        keys = [0]
    else:
        keys = []
    for key in keys:
        yield (key,)
        for path in paths_in(value[key]):
            yield (key, *path)


def mutated(parameters, path, value):
    parameters = copy.deepcopy(parameters)
    *parent_keys, key = path
    holder = parameters
    for parent_key in parent_keys:
        holder = holder[parent_key]
    if value is LEFT_OUT:
        del holder[key]
    else:
        holder[key] = value
    return parameters


def as_protocol_1(parameters):
    """What the prefill pool of snug 0.1 would have sent."""
    manifest = dict(parameters["snug"])
    manifest["digests"] = manifest.pop("checksums")
    terms = manifest["terms"] | {"version": "1 on vLLM 0.35.0"}
    del terms["weights_digest"]
    del terms["settings"]
    return parameters | {"snug": manifest | {"terms": terms}}


class TestAbort:
    @pytest.fixture(scope="class")
    @classmethod
    def traffic(cls, prefiller, tiny):
        with pair(prefiller, tiny(), {"guard": "abort"}, prefill={"options": {"staging_tokens": 512}}) as traffic:
            yield traffic

    def test_false_size_in_the_first_handshake_does_not_spoil_the_next(self, prefiller, traffic, errors):
        for lie in ({"tp_size": 2}, {"pp_size": 2}):
            assert hand_over(prefiller, traffic, fresh(), **lie).finish_reason == "error"
        assert_errors(errors, 503, "could not be read from the prefill pool", count=2)
        assert hand_over(prefiller, traffic, fresh()).finish_reason == "length"
        prefiller.call(expire_leases)

    @pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
    def test_bad_handoff_returns_no_token_and_serves_no_hit(self, prefiller, traffic, fault, log):
        prompt = fresh()
        result = suffer(prefiller, traffic, fault, prompt)
        assert result.token_ids == []
        assert result.finish_reason == "error"
        assert result.stop_reason == "snug_cache_guard"
        assert FAULTS[fault] in log.text
        assert traffic.scheduler.guard_counts["snug_requests_aborted"] == 1
        traffic.cached_tokens = 0
        assert answer(traffic, prompt, None).finish_reason == "length"
        assert not traffic.cached_tokens

    def test_no_change_to_the_parameters_gives_a_wrong_token_or_stops_an_engine(self, prefiller, traffic):
        prompt = fresh(20)
        sound = prefiller.prefill(prompt)
        handed_over = answer(traffic, prompt, sound, tokens=1)
        traffic.scheduler.reset_prefix_cache()
        computed_here = answer(traffic, prompt, None, tokens=1)

        finish_reasons = set()
        for path, value in itertools.product(paths_in(sound), WRONG_VALUES):
            # These would name another peer. They only fail vLLM's handshake, after five seconds each.
            if path[0] in ("remote_host", "remote_port", "remote_engine_id") and value in (3, "", True):
                continue
            assert traffic.scheduler.reset_prefix_cache()
            traffic.scheduler.connector.connector_scheduler._reader_by_handoff.clear()  # Or none would read again.
            changed = mutated(sound, path, value)
            with contextlib.suppress(
                KeyError, TypeError
            ):  # Signed where it can be, or only the signature would be tested.
                changed = signed(changed)
            result = answer(traffic, prompt, changed, tokens=1)
            if result.finish_reason != "error":
                assert result.logprobs in (handed_over.logprobs, computed_here.logprobs), (path, value)
            finish_reasons.add(result.finish_reason)
        assert finish_reasons == {"error", "length"}
        assert not traffic.has_leaked()
        assert prefiller.call(is_empty)

    @pytest.mark.parametrize(
        "change",
        [
            {"remote_block_ids": [[1] * 100_000]},
            {"remote_block_ids": [[2**24 - 1] * 2]},
            {"remote_block_ids": [[1, 2], [1, 2]]},
            {"remote_num_tokens": 16},
            {"remote_host": "a/b\n"},
        ],
        ids=["many_blocks", "far_blocks", "two_groups", "fewer_tokens", "host"],
    )
    def test_parameters_that_do_not_fit_are_an_error(self, prefiller, traffic, change):
        prompt = fresh(20)
        result = hand_over(prefiller, traffic, prompt, **change)
        assert result.token_ids == []
        assert result.finish_reason == "error"
        assert hand_over(prefiller, traffic, prompt).finish_reason == "length"
        prefiller.call(expire_leases)

    def test_aborted_request_keeps_its_blocks_until_the_transfer_ends(self, prefiller, traffic):
        prompt = fresh(200)
        parameters = prefiller.prefill(prompt)
        with prefiller.frozen():
            decode(traffic, "aborted", prompt, parameters)
            wait_for_the_read(traffic, "aborted")
            blocks = traffic.blocks("aborted")
            traffic.engine.abort_request(["aborted"])
            traffic.add("next", fresh(200), greedy(30))
            traffic.step(20)
            assert [block.ref_cnt for block in blocks] == [1] * 13
            held_ids = {block.block_id for block in blocks}
            assert held_ids.isdisjoint(block.block_id for block in traffic.blocks("next"))
        assert len(traffic.finish()["next"].token_ids) == 30
        assert not traffic.has_leaked()
        assert prefiller.call(is_empty)

    def test_read_that_stalls_ends_its_request_but_keeps_its_blocks(self, prefiller, traffic, errors, monkeypatch):
        assert hand_over(prefiller, traffic, fresh()).finish_reason == "length"  # A frozen pool cannot shake hands.
        prompt = fresh(200)
        parameters = prefiller.prefill(prompt)
        with prefiller.frozen():
            decode(traffic, "stalled", prompt, parameters)
            wait_for_the_read(traffic, "stalled")
            blocks = traffic.blocks("stalled")
            monkeypatch.setattr(decode_scheduler, "monotonic", lambda: time.monotonic() + 301)
            traffic.step(3)
            assert "stalled" in traffic.outputs
            assert_errors(errors, 503, "the prefill pool did not send the blocks in time")
            assert [block.ref_cnt for block in blocks] == [1] * 13
        traffic.finish()
        assert not traffic.has_leaked()
        assert prefiller.call(is_empty)

    def test_refusal_beside_a_request_with_logprobs_harms_neither(self, traffic):
        traffic.add("scored", fresh(), greedy(8))
        traffic.step(3)
        assert answer(traffic, fresh(), {"do_remote_prefill": True}).finish_reason == "error"
        assert len(traffic.outputs["scored"].logprobs) == 8

    def test_lease_that_has_run_out_is_an_error_with_its_cause(self, prefiller, traffic, errors):
        result = hand_over(prefiller, traffic, fresh(), remote_blocks_expiry_time=0.0)
        assert result.finish_reason == "error"
        assert result.stop_reason == "snug_cache_guard"
        assert_errors(errors, 503, "could not be read from the prefill pool")
        prefiller.call(expire_leases)
        assert prefiller.call(is_empty)

    def test_samples_of_one_request_share_one_read(self, prefiller, traffic):
        traffic.scheduler.guard_counts.clear()
        prompt = fresh()
        parameters = prefiller.prefill(prompt, n=8)  # The staging buffer could hold only six copies of this prompt.
        params = SamplingParams(n=3, max_tokens=4, detokenize=False, extra_args={"kv_transfer_params": parameters})
        traffic.add("three", prompt, params)
        sample_stats = [request.prefill_stats for request in traffic.scheduler.requests.values()]
        traffic.finish()
        assert [stats.num_cached_tokens for stats in sample_stats] == [70, 64, 64]
        assert traffic.scheduler.guard_counts[VERIFIED] == 5
        assert prefiller.call(is_empty)

    def test_blocks_of_a_prompt_with_media_do_not_serve_one_without(self, prefiller, traffic):
        prompt = fresh()
        parameters = prefiller.prefill(prompt)
        for media in ("unhashed", "0" * 32):
            assert (
                answer(traffic, prompt, signed(mutated(parameters, ("snug", "media"), media))).finish_reason == "error"
            )
        assert answer(traffic, prompt, parameters).finish_reason == "length"

    @pytest.mark.parametrize("options", [{"prompt_logprobs": 0}, {"name": "cmpl-abc-1"}], ids=["logprobs", "second"])
    def test_prompt_that_no_pool_will_read_is_not_staged(self, prefiller, traffic, options):
        assert prefiller.prefill(fresh(), **options) is None
        assert prefiller.call(is_empty)

    def test_runner_never_sees_the_parameters(self, traffic):
        request = decode(traffic, "shifted", fresh(), {"mrope_position_delta": 2**40})
        assert request.sampling_params.extra_args == {}
        assert traffic.finish()["shifted"].finish_reason == "length"

    def test_prompts_wait_in_order_for_a_full_staging_buffer(self, prefiller, traffic):
        rng = random.Random(0)
        prompts = [fresh(300), fresh(400)]  # The second must wait for the first, and no shorter one may pass it.
        prompts += [fresh(rng.randint(1, 250)) for _ in range(14)]
        prefiller.call(queue_prompts, prompts)
        traffic.scheduler.guard_counts.clear()
        order = []
        while len(order) < len(prompts):
            ready = prefiller.call(take_steps, 10)
            for name, parameters in ready.items():
                decode(traffic, name, prompts[int(name)], parameters)
            order += ready
            for name in ready:
                assert traffic.finish()[name].finish_reason == "length"
        assert order[:2] == ["0", "1"]
        num_blocks = sum(math.ceil(len(prompt) / BLOCK_SIZE) for prompt in prompts)
        assert traffic.scheduler.guard_counts[VERIFIED] == num_blocks
        assert prefiller.call(is_empty)

    def test_prompt_that_is_aborted_gives_its_staging_blocks_back(self, prefiller, traffic):
        assert not prefiller.call(queue_prompts, [fresh(400), fresh(400)])
        prefiller.call(abort_prompts, ["0", "1"])
        assert prefiller.call(is_empty)

    def test_without_a_secret_only_the_loopback_is_read_from(self, prefiller, traffic, errors, monkeypatch):
        monkeypatch.setattr(decode_scheduler, "is_loopback", lambda host: False)  # So that no other address is named.
        assert hand_over(prefiller, traffic, fresh()).finish_reason == "error"
        assert_errors(errors, 500, "Without a secret, this pool reads only from the loopback address")
        prefiller.call(expire_leases)

    def test_block_that_is_overwritten_after_its_arrival_gives_no_token(self, prefiller, traffic, log):
        prompt = fresh()
        request = decode(traffic, "overwritten", prompt, prefiller.prefill(prompt))
        while request.status != RequestStatus.RUNNING:
            traffic.step()
        num_sound = request.num_output_tokens + request.num_output_placeholders
        first, second, *_ = (block.block_id for block in traffic.blocks("overwritten"))
        traffic.engine.collective_rpc(change_bytes, args=("layer_replaced", 0, first, second))
        result = traffic.finish()["overwritten"]
        assert (result.finish_reason, len(result.token_ids)) == ("error", num_sound)
        assert "broke rule 'overwrite'" in log.text

    def test_pool_in_the_wrong_place_says_so(self, traffic, log):
        assert answer(traffic, fresh(), {"do_remote_decode": True}).finish_reason == "error"
        assert "This is a decode pool, and was asked to prefill" in log.text


class TestRecompute:
    @pytest.fixture(scope="class")
    @classmethod
    def traffic(cls, prefiller, tiny):
        with pair(prefiller, tiny()) as traffic:
            yield traffic

    @pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
    def test_bad_handoff_is_computed_in_the_decode_pool(self, prefiller, traffic, fault):
        prompt = fresh()
        result = suffer(prefiller, traffic, fault, prompt)
        assert traffic.scheduler.guard_counts["snug_requests_recomputed"] == 1
        assert traffic.scheduler.reset_prefix_cache()
        alone = answer(traffic, prompt, None)
        assert result.token_ids == alone.token_ids
        assert result.cumulative_logprob == pytest.approx(alone.cumulative_logprob, abs=0.1)

    def test_parameters_of_an_earlier_protocol_name_the_difference_of_releases(self, prefiller, traffic, errors):
        """Were they taken for malformed ones, this mode would compute every prompt again, and fail none."""
        prompt = fresh()
        parameters = as_protocol_1(prefiller.prefill(prompt))
        assert answer(traffic, prompt, parameters).finish_reason == "error"
        assert_errors(errors, 500, "The prefill pool speaks protocol '1 on vLLM 0.35.0', and this pool '4 on vLLM")
        assert_errors(errors, 500, "install the same releases")
        prefiller.call(expire_leases)

    @pytest.mark.parametrize(
        ("prefill", "message"),
        [
            ({"other_weights": True}, "serves another model, '.*other.*' .* than this pool's '.*tiny"),
            ({"options": {"decode_cache": "bfloat16"}}, 'set the snug option "decode_cache" there to "fp8_e4m3"'),
            ({"hf_overrides": {"rms_norm_eps": 0.01}}, "with the weights of this pool's but not its settings"),
            ({"block_size": 32}, "has blocks of 32 tokens, and this pool 16"),
        ],
        ids=["model", "cache", "settings", "block_size"],
    )
    def test_pool_that_differs_is_refused_by_name(self, prefiller, traffic, tiny, tmp_path, log, prefill, message):
        def fine_tune(tensors):
            tensors["model.layers.1.self_attn.v_proj.weight"][-1, -1] += 0.5  # Where no sample of tensors looks.

        keywords = dict(prefill)
        has_other_weights = keywords.pop("other_weights", False)
        checkpoint = save_tiny(tmp_path / "other", edit=fine_tune) if has_other_weights else tiny()
        prefiller.start(checkpoint, **keywords)
        assert hand_over(prefiller, traffic, fresh()).finish_reason == "error"
        assert re.search(message, log.text)


class TestDeadDecodePool:
    """Its handoffs are never read. A lease is 30 s, and the first heartbeat is due within three."""

    @pytest.fixture(scope="class")
    @classmethod
    def traffic(cls, prefiller, tiny):
        with pair(prefiller, tiny(), prefill={"options": {"staging_tokens": 512}}) as traffic:
            assert hand_over(prefiller, traffic, fresh()).finish_reason == "length"  # The pools shake hands.
            assert prefiller.call(is_empty)
            yield traffic

    def test_unclaimed_blocks_go_to_a_waiting_prompt_and_serve_nobody_late(self, prefiller, traffic):
        late_prompt, waiting_prompt = fresh(480), fresh(480)
        late = prefiller.prefill(late_prompt)
        assert prefiller.call(staging_usage) == 30 / 32
        assert not prefiller.call(take_steps_after, 5, 10)
        assert prefiller.call(staging_usage) == 30 / 32  # Nobody needs them yet.

        ready = prefiller.call(queue_prompts, [waiting_prompt]) | prefiller.call(take_steps, 20)
        traffic.scheduler.guard_counts.clear()
        assert answer(traffic, late_prompt, late).finish_reason == "length"
        assert answer(traffic, waiting_prompt, ready["0"]).finish_reason == "length"
        counts = traffic.scheduler.guard_counts
        assert (counts["snug_requests_recomputed"], counts[VERIFIED]) == (1, 30)
        assert prefiller.call(is_empty)

    def test_blocks_that_a_busy_decode_pool_has_claimed_stay(self, prefiller, traffic):
        prompt = fresh(480)
        parameters = prefiller.prefill(prompt)
        prefiller.call(take_steps, 2)
        side = traffic.scheduler.connector.connector_scheduler
        with mock.patch.object(side, "get_num_new_matched_tokens", return_value=(None, False)):  # It stays queued.
            decode(traffic, "queued", prompt, parameters)
            traffic.step(3)
            time.sleep(0.5)
            assert not prefiller.call(queue_prompts, [fresh(480)])
            assert not prefiller.call(take_steps_after, 5, 20)
        traffic.scheduler.guard_counts.clear()
        assert traffic.finish()["queued"].finish_reason == "length"
        assert traffic.scheduler.guard_counts[VERIFIED] == 30
        prefiller.call(abort_prompts, ["0"])


@pytest.mark.slow
def test_pools_must_hold_the_same_version_of_an_adapter(prefiller, tiny, tmp_path):
    adapter = save_adapter(tmp_path, tiny("qwen"))[0]
    newer = str(shutil.copytree(adapter, tmp_path / "newer"))
    rewrite(newer)
    lora = {"enable_lora": True, "max_lora_rank": 8, "enforce_eager": True}
    with pair(prefiller, tiny("qwen"), {"guard": "abort"}, prefill=lora, **lora) as traffic:
        decode_adapter = LoRARequest("adapter", 1, adapter)
        for lora_id, path, finish_reason in [(1, adapter, "length"), (2, newer, "error")]:
            prompt = fresh()
            parameters = prefiller.call(prefill_with_adapter, prompt, LoRARequest("adapter", lora_id, path))
            params = greedy(2, extra_args={"kv_transfer_params": parameters})
            traffic.engine.add_request(path, {"prompt_token_ids": prompt}, params, lora_request=decode_adapter)
            assert traffic.finish()[path].finish_reason == finish_reason


@pytest.mark.slow
def test_pools_with_other_scales_are_refused_even_as_one_model(prefiller, published, log):
    plain = published(**MODELS["Mixtral"], scaled=False).path
    scaled = published(**MODELS["Mixtral"], scaled=True).path
    settings = {"kv_connector_extra_config": {"enforce_handshake_compat": False}}
    unfitted = {"calibration": "off"}  # A fit would take the place of both checkpoints' scales.
    prefill = {"checkpoint": scaled, "options": unfitted}
    with pair(prefiller, plain, unfitted, prefill, kv_transfer_config=settings) as traffic:
        assert hand_over(prefiller, traffic, fresh()).finish_reason == "error"
    assert "The prefill pool has other cache scales than this pool" in log.text


@pytest.mark.slow
@pytest.mark.parametrize("guard", ["log", "off"])
def test_no_mode_uses_a_bad_handoff(prefiller, tiny, log, guard):
    with pair(prefiller, tiny(), {"guard": guard}) as traffic:
        for fault in (changed_byte, another_prompts_parameters):
            assert suffer(prefiller, traffic, fault, fresh()).finish_reason == "length"
            assert FAULTS[fault] in log.text
            assert traffic.scheduler.guard_counts["snug_requests_recomputed"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("is_verified", [False, True])
def test_short_transfer_leaks_an_earlier_secret_only_without_the_checksums(prefiller, monkeypatch, is_verified):
    if not is_verified:
        monkeypatch.setattr(Arrival, "first_fault", lambda *_: None)
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    sizes = {"max_model_len": 128, "kv_cache_memory_bytes": 16 << 20}
    secret = tokenizer.encode("The secret password is swordfish. " * 20)[:110]
    probe = tokenizer.encode("It rained all day in the small town. " * 10 + "The secret password is")
    # The decode pool has so few blocks that the probe gets those that held the secret.
    with pair(prefiller, SMOL, prefill=sizes, **sizes, num_gpu_blocks_override=9) as traffic:
        assert "swordfish" not in tokenizer.decode(hand_over(prefiller, traffic, probe).token_ids)
        assert answer(traffic, secret, prefiller.prefill(secret), 16).finish_reason == "length"
        with one_block_of_many():
            result = answer(traffic, probe, prefiller.prefill(probe), 16)
    assert result.finish_reason == "length"
    assert ("swordfish" not in tokenizer.decode(result.token_ids)) == is_verified


def finish_within(traffic, seconds):
    deadline = time.monotonic() + seconds
    while traffic.is_busy:
        assert time.monotonic() < deadline
        traffic.step()


@pytest.mark.slow
@pytest.mark.parametrize(("guard", "finish_reason"), [("abort", "error"), ("recompute", "length")])
def test_prefiller_that_is_killed_in_a_transfer_leaves_no_request_waiting(tiny, errors, guard, finish_reason):
    with contextlib.closing(Prefiller()) as prefiller, pair(prefiller, tiny(), {"guard": guard}) as traffic:
        prompts = {name: fresh(200) for name in ("before", "during", "after")}
        parameters = {name: prefiller.prefill(prompt) for name, prompt in prompts.items()}
        assert answer(traffic, prompts["before"], parameters["before"]).finish_reason == "length"
        with prefiller.frozen() as process:
            decode(traffic, "during", prompts["during"], parameters["during"])
            wait_for_the_read(traffic, "during")
            process.kill()
        finish_within(traffic, seconds=120)
        assert traffic.outputs["during"].finish_reason == finish_reason

        decode(traffic, "after", prompts["after"], parameters["after"])
        finish_within(traffic, seconds=120)
        assert traffic.outputs["after"].finish_reason == finish_reason

        num_errors = 2 if finish_reason == "error" else 0
        assert_errors(errors, 503, "could not be read from the prefill pool", num_errors)
        assert not traffic.has_leaked()


@pytest.mark.skipif(not hasattr(KVTransferConfig, "enable_kv_checksum"), reason="it came with vLLM 0.36")
def test_vllms_own_checksums_are_refused_by_name(tiny):
    refusal = pytest.raises(ValueError, match='A decode pool does not support "enable_kv_checksum"')
    with refusal, start_pool("decode", tiny(), kv_transfer_config={"enable_kv_checksum": True}):
        pass
