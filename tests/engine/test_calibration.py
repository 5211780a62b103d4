"""The option "calibration", with files that `snug calibrate` and `snug compress --data` wrote."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

from engine_ext.loading.calibration import digest_of, own_calibration
from quant_methods.offline.calibration.file import IN_CHECKPOINT, read_calibration
from quant_methods.options import read_options

from rig.commands import snug
from rig.engines import chosen_logprobs, score, start
from rig.models.checkpoints import Reference, random_tokens, save_tiny, skew_keys
from rig.models.published import MODELS
from rig.models.texts import add_tokenizer, save_text
from rig.pools import answer, pair
from rig.servers import PROGRAMS
from rig.tolerances import assert_agrees, distance

PROMPT = random_tokens(0, 200)
KEEP = {"experts": "keep"}
SMALL = ["--tokens", "1024", "--sample-length", "64"]


class Skewed(NamedTuple):
    """A model whose keys have a large mean, so that a calibration matters."""

    model: str
    option: dict  # It names the model's calibration.
    compressed: str  # This is the output of `snug compress --data`.


def calibrated(model, folder):
    """Runs `snug calibrate`, and returns the option that names its file."""
    file = folder / "made" / "calibration.safetensors"
    snug("calibrate", add_tokenizer(model), "--data", save_text(folder).path, "--output", file, *SMALL)
    return {"calibration": str(file)}


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("skewed")
    model = save_tiny(folder / "model", "biased", edit=skew_keys)
    option = calibrated(model, folder)
    snug("compress", model, folder / "out", "--data", save_text(folder).path, *SMALL)
    return Skewed(model, option, str(folder / "out"))


def error_of(model, options, **arguments):
    with start(model, KEEP | options, **arguments) as llm:
        tokens, logprobs = score(llm, PROMPT, 20)
    return distance(logprobs, Reference(model, torch.float32).logprobs(tokens))


def plain_error(model):
    reference = Reference(model, torch.float32)
    return distance(reference.logprobs(PROMPT, (1.0, 1.0)), reference.logprobs(PROMPT))


@pytest.mark.parametrize(
    "ranks", [1, *(pytest.param(ranks, marks=[pytest.mark.slow, pytest.mark.two_ranks]) for ranks in (2, 4))]
)
def test_calibration_brings_the_fp8_cache_closer_at_any_rank_count(skewed, ranks, log):
    """There are two key heads, so four ranks share them."""
    if current_platform.is_cuda() and current_platform.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    model, option, _ = skewed
    assert error_of(model, option, tensor_parallel_size=ranks) < 0.5 * plain_error(model)
    if ranks == 1:  # With more, the workers log in other processes.
        assert f"fp8_e4m3, calibrated ({read_calibration(option['calibration']).digest()[:8]})" in log.text


@pytest.mark.slow
def test_mla_gets_the_files_scales(tmp_path):
    def shrink(tensors):
        """At scale 1 such latents are subnormal."""
        for name in tensors:
            if "kv_a_layernorm" in name or "kv_a_proj" in name:
                tensors[name] /= 512
            if "kv_b_proj" in name:
                tensors[name] *= 512

    model = save_tiny(tmp_path / "model", "mla", edit=shrink)
    option = calibrated(model, tmp_path)
    assert error_of(model, option) < 0.4 * plain_error(model)


@pytest.mark.slow
def test_keys_under_a_soft_cap_are_not_shifted(tiny, tmp_path):
    model = tiny("hybrid")
    option = calibrated(model, tmp_path)
    assert not any(layer.key_mean.any() for layer in read_calibration(option["calibration"]).layers.values())
    assert error_of(model, option) < 1.5 * plain_error(model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Kimi K2.5", "GLM-5.2"])
def test_published_formats_calibrate_and_serve(published, tmp_path, name):
    model = published(**MODELS[name])
    with start(model.path, calibrated(model.path, tmp_path)) as llm:
        tokens, logprobs = score(llm, PROMPT[:60], 4)
    assert_agrees(model.twin, tokens, logprobs, model.group_size, (1.0, 1.0))


def configured(model, options=None, **arguments):
    arguments = {"quantization": "snug", "additional_config": {"snug": options or {}}, **arguments}
    return EngineArgs(model, skip_tokenizer_init=True, **arguments).create_engine_config()


def calibration_on_a_rank(config):
    return own_calibration(config, read_options(config.additional_config))


def test_checkpoints_own_file_is_found_wherever_it_can_apply(skewed):
    model, option, out = skewed
    assert digest_of(configured(out)) == read_calibration(Path(out) / IN_CHECKPOINT).digest()
    assert calibration_on_a_rank(configured(out, option)).digest() == read_calibration(option["calibration"]).digest()
    assert not digest_of(configured(model))
    assert not digest_of(configured(out, {"calibration": "off"}))
    assert not digest_of(configured(out, kv_cache_dtype="bfloat16"))


def test_calibration_that_cannot_apply_is_refused(skewed, tiny):
    model, option, _ = skewed
    refusals = {
        "made for another model, 'model'": (tiny(), option, {}),
        "Cannot read the calibration absent": (model, {"calibration": "absent"}, {}),
        "for an FP8 e4m3 or a 4-bit cache, and this one is bfloat16": (model, option, {"kv_cache_dtype": "bfloat16"}),
        "only the guard is on": (model, option, {"quantization": "snug_guard"}),
        "remove --load-format": (model, option, {"load_format": "dummy"}),
    }
    for message, (checkpoint, options, arguments) in refusals.items():
        with pytest.raises(ValueError, match=message):
            calibration_on_a_rank(configured(checkpoint, options, **arguments))


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_calibration_outlasts_a_reload(skewed, monkeypatch, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    model, option, _ = skewed
    with start(model, KEEP | option) as llm:
        _, before = score(llm, PROMPT, 4)
        llm.collective_rpc("reload_weights")
        llm.reset_prefix_cache()
        assert torch.equal(score(llm, PROMPT, 4)[1], before)


def test_fine_tune_of_any_part_is_another_model(tmp_path):
    """A sample of the first, middle and last layer would see none of these changes."""

    def fine_tune(tensors):
        for layer in (1, 2, 4):
            tensors[f"model.layers.{layer}.self_attn.k_proj.weight"] *= 1.5

    def change_one_weight(tensors):
        tensors["model.embed_tokens.weight"][-1, -1] += 1

    base = save_tiny(tmp_path / "base", num_hidden_layers=6)
    option = calibrated(base, tmp_path)
    assert calibration_on_a_rank(configured(base, option))
    for edit in (fine_tune, change_one_weight):
        other = save_tiny(tmp_path / edit.__name__, num_hidden_layers=6, edit=edit)
        with pytest.raises(ValueError, match="made for another model, 'base'"):
            calibration_on_a_rank(configured(other, option))


def test_compressed_checkpoint_that_was_changed_is_no_longer_its_source(skewed, tmp_path):
    changed = shutil.copytree(skewed.compressed, tmp_path / "changed")
    assert calibration_on_a_rank(configured(str(changed)))
    tensors = load_file(Path(skewed.compressed, "experts-00001.safetensors"))
    next(tensor for name, tensor in tensors.items() if name.endswith("_scale")).mul_(2)
    save_file(tensors, changed / "experts-00001.safetensors")
    with pytest.raises(ValueError, match="made for another model"):
        calibration_on_a_rank(configured(str(changed)))


def test_checkpoint_records_that_it_has_a_calibration(skewed, tmp_path):
    """Here it came along from the source, so no file's name tells of it."""
    model, option, _ = skewed
    source = shutil.copytree(model, tmp_path / "source")
    (source / "snug").mkdir()
    shutil.copy(option["calibration"], source / IN_CHECKPOINT)
    out = tmp_path / "out"
    snug("compress", source, out, "--plain")
    assert calibration_on_a_rank(configured(str(out)))
    shutil.rmtree(out / "snug")
    with pytest.raises(ValueError, match=r"was compressed with a calibration, but lacks snug/calibration\.safetensors"):
        configured(str(out))


@pytest.mark.slow
def test_commands_overwrite_nothing_and_ignore_no_argument(skewed, tmp_path):
    model, option, out = skewed
    data = ["--data", save_text(tmp_path).path]
    refusals = {
        "exists; remove it": ["calibrate", model, *data, "--output", option["calibration"]],
        "vLLM would take .* for weights": ["calibrate", model, *data, "--output", f"{model}/c.safetensors"],
        "context is 512 tokens": ["calibrate", model, *data, "--output", tmp_path / "c", "--sample-length", 600],
        "--plain runs no tokens": ["compress", model, tmp_path / "out", "--plain", "--tokens", 64],
        "is compressed already": ["eval", out, *data],
        "did not make .* from": ["eval", model, *data, "--compressed", model],
        "An interval needs 4 samples": ["eval", model, *data, "--tokens", 64],
        "remove --kv-cache-dtype bfloat16": ["eval", model, *data, *SMALL, "--kv-cache-dtype", "bfloat16"],
        "are in groups of 32": [
            *("eval", model, *data, *SMALL, "--compressed", out),
            *("--additional-config", '{"snug": {"group_size": 64}}'),
        ],
    }
    for message, arguments in refusals.items():
        with pytest.raises(SystemExit, match=message):
            snug(*arguments)


@pytest.mark.slow
def test_pools_pair_only_on_the_same_calibration(prefiller, skewed, log):
    model, option, out = skewed
    with pair(prefiller, out, KEEP, {"checkpoint": model, "options": option}) as traffic:
        assert answer(traffic, PROMPT, prefiller.prefill(PROMPT)).finish_reason == "error"
    assert "The prefill pool has another calibration" in log.text
    with pair(prefiller, model, KEEP | option, {"options": option}) as traffic:
        result = answer(traffic, PROMPT, prefiller.prefill(PROMPT), 60)
        assert traffic.scheduler.guard_counts["snug_handoff_pages_verified"] == 13
    exact = Reference(model, torch.float32).logprobs([*PROMPT, *result.token_ids])[-60:]
    assert distance(chosen_logprobs(result.token_ids, result.logprobs), exact) < 0.5 * plain_error(model)


@pytest.mark.slow
def test_eval_measures_what_transformers_does_and_data_helps(skewed, tmp_path):
    model, _, out = skewed
    data = save_text(tmp_path, 252, seed=7)
    command = [PROGRAMS / "snug", "eval", model, "--data", data.path, "--compressed", out, "--json", *SMALL]
    command += ["--rows", "plain_cache,experts,both,calibrated_cache,calibrated_experts,calibrated_both"]
    evaluation = json.loads(subprocess.check_output([*command, "--kv-cache-memory-bytes", "8M"]))
    results = evaluation["results"]
    rows = torch.tensor(random_tokens(7, 504)).view(8, 63)
    rows = torch.cat([torch.ones(8, 1).long(), rows], 1)
    with torch.no_grad():
        p = Reference(model, torch.float32).model(rows).logits[:, :-1].log_softmax(-1)
        q = Reference(model, torch.float32, group_size=32).model(rows).logits[:, :-1].log_softmax(-1)
    assert (evaluation["samples"], evaluation["tokens"]) == (8, 504)
    assert results["experts"]["kl"]["value"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.2)
    perplexity = (-p.gather(2, rows[:, 1:, None]).mean()).exp().item()
    assert results["reference"]["perplexity"]["value"] == pytest.approx(perplexity, rel=0.02)
    # The flag's own fit finds these keys' mean as well as data does, so the cache is held against a plain one.
    assert results["calibrated_cache"]["kl_ratio_to_plain"]["value"] < 0.95
    for part in ("experts", "both"):
        assert results[f"calibrated_{part}"]["kl_ratio"]["value"] < 0.95
