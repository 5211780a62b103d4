"""The cache fits itself at start-up, with no data."""

import json
import os
import shutil
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs

from engine_ext.loading.fit import start_up
from engine_ext.loading.fit.choice import is_fitting, obstacle_to_fit
from quant_methods.offline.calibration.file import read_calibration

from rig.commands import snug
from rig.engines import fits_of, on_the_cpu, rounding_of, score, start
from rig.models.checkpoints import SMOL, Reference, random_tokens, save_tiny, skew_keys
from rig.servers import serve
from rig.tolerances import distance

PROMPT = random_tokens(0, 200)
KEEP = {"experts": "keep"}


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    """Its keys have a large bias, as Qwen2's have."""
    return save_tiny(tmp_path_factory.mktemp("skewed"), "biased", edit=skew_keys)


@pytest.fixture
def kept_fits(tmp_path, monkeypatch):
    """Lists the files of a cache folder that is empty at first."""
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    return lambda: list(tmp_path.glob("cache/snug/fits/*.safetensors"))


def logprobs_of(model, options=KEEP, **arguments):
    with start(model, options, **arguments) as llm:
        return score(llm, PROMPT, 1)[1][:-1]


def assert_are_close(fit, other):
    """A key matrix is free up to a rotation, so what is compared is its product with its transpose."""
    assert fit.keys() == other.keys()
    for ours, theirs in zip(fit.values(), (other[index] for index in fit), strict=True):
        assert (ours.key_mean - theirs.key_mean).norm() <= 0.02 * theirs.key_mean.norm()
        shapes = [layer.key_matrix @ layer.key_matrix.mT for layer in (ours, theirs)]
        ours_shape, their_shape = (shape / shape.norm(dim=(1, 2), keepdim=True) for shape in shapes)
        assert (ours_shape - their_shape).norm(dim=(1, 2)).max() < 0.1


def test_keys_with_a_large_bias_lose_far_less_unless_the_fit_is_off(skewed, log):
    exact = Reference(skewed, torch.float32).logprobs(PROMPT)
    fitted = distance(logprobs_of(skewed), exact)
    assert "cache:   fp8_e4m3, fitted (" in log.text
    log.clear()
    unfitted = distance(logprobs_of(skewed, KEEP | {"calibration": "off"}), exact)
    assert "fitted" not in log.text
    assert fitted < unfitted / 3


@pytest.mark.parametrize("family", ["biased", "hybrid"])
def test_fit_is_the_one_that_transformers_activations_give(tiny, skewed, kept_fits, tmp_path, family):
    """The hybrid has a window and a soft cap. The engine takes each sequence in three steps."""
    model = skewed if family == "biased" else tiny(family)
    snug("calibrate", model, "--output", tmp_path / "file", "--tokens", 1024, "--sample-length", 128)
    with start(model, KEEP, max_num_batched_tokens=48) as llm:
        assert_are_close(rounding_of(llm), read_calibration(tmp_path / "file").layers)


def test_fit_is_kept_until_the_weights_change_or_it_is_damaged(skewed, kept_fits, tmp_path):
    model = shutil.copytree(skewed, tmp_path / "model")
    with mock.patch.object(start_up, "fit_layers", wraps=start_up.fit_layers) as fitting:
        first = logprobs_of(str(model))
        assert torch.equal(logprobs_of(str(model)), first)
        assert fitting.call_count == 1

        (kept,) = kept_fits()
        whole = kept.read_bytes()
        kept.write_bytes(whole[:-1])
        assert torch.equal(logprobs_of(str(model)), first)
        assert kept.read_bytes() == whole

        tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
        tensors["model.layers.1.self_attn.k_proj.bias"][-1] += 50
        save_file(tensors, model / "model.safetensors", {"format": "pt"})
        logprobs_of(str(model))
        assert (fitting.call_count, len(kept_fits())) == (3, 2)


@pytest.mark.slow
def test_engine_that_cannot_keep_its_fit_still_has_one(skewed, kept_fits, log):
    folder = Path(os.environ["VLLM_CACHE_ROOT"], "snug")
    folder.mkdir(parents=True)
    (folder / "fits").touch()
    logprobs_of(skewed)
    assert "Every start will fit the cache again" in log.text
    assert "fp8_e4m3, fitted (" in log.text


@pytest.fixture(scope="module")
def fit_of_one_rank(skewed):
    with start(skewed, KEEP) as llm:
        return rounding_of(llm)


@pytest.mark.slow
@pytest.mark.two_ranks
@pytest.mark.parametrize(
    "layout",
    [
        {"tensor_parallel_size": 2, "enable_expert_parallel": True},
        pytest.param({"tensor_parallel_size": 4}, marks=on_the_cpu),  # Two ranks hold each key head.
        {"pipeline_parallel_size": 2},
    ],
    ids=["tp2", "tp4", "pp2"],
)
def test_all_ranks_have_one_fit(skewed, fit_of_one_rank, kept_fits, layout):
    with start(skewed, KEEP, **layout) as llm:
        first, *others = fits_of(llm)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    assert_are_close(first, fit_of_one_rank)
    assert len(kept_fits()) == 1


@pytest.mark.slow
@pytest.mark.two_ranks
def test_data_parallel_ranks_have_one_fit(skewed, fit_of_one_rank, kept_fits, tmp_path):
    flags = ["--quantization", "snug", "--additional-config", json.dumps({"snug": KEEP}), "--skip-tokenizer-init"]
    flags += ["--data-parallel-size", "2", "--enable-expert-parallel", "--kv-cache-memory-bytes", "8M"]
    with serve(tmp_path, skewed, *flags) as client:
        client.completions.create(model=skewed, prompt=PROMPT, max_tokens=2)
    (kept,) = kept_fits()
    fit = read_calibration(kept)
    assert_are_close(fit.layers, fit_of_one_rank)
    (server_log,) = tmp_path.glob("*.log")
    assert server_log.read_text().count(f"fitted ({fit.digest()[:8]})") == 2


def connected(name, **more):
    return {"kv_transfer_config": KVTransferConfig(kv_connector=name, kv_role="kv_both", **more)}


CHILDREN = ("OffloadingConnector", "ExampleConnector")
SEVERAL = {"connectors": [{"kv_connector": name, "kv_role": "kv_both"} for name in CHILDREN]}


@pytest.mark.parametrize(
    ("arguments", "obstacle"),
    [
        ({"load_format": "dummy"}, "the weights are random"),
        ({"load_format": "ipc_cache"}, "the weights are shared"),
        (connected("ExampleConnector"), "ExampleConnector would mix"),
        (connected("NixlConnector"), "NixlConnector would mix"),
        (connected("MultiConnector", kv_connector_extra_config=SEVERAL), "ExampleConnector would mix"),
        ({"kv_cache_dtype": "bfloat16"}, ""),
        ({"quantization": "snug_guard", "kv_cache_dtype": "fp8"}, ""),
    ],
)
def test_no_fit_where_it_would_do_harm_or_nothing(skewed, arguments, obstacle):
    arguments = {"quantization": "snug", "disable_hybrid_kv_cache_manager": True} | arguments
    config = EngineArgs(skewed, skip_tokenizer_init=True, **arguments).create_engine_config()
    assert not is_fitting(config)
    assert obstacle_to_fit(config).startswith(obstacle)
    assert bool(obstacle_to_fit(config)) == bool(obstacle)


def save_smol_with_a_bias(folder, bias):
    """The bias is in the two channels of each key head that RoPE turns most slowly, where Qwen2 has its own."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16, attention_bias=True)
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.data.zero_()
        if name.endswith("k_proj.bias"):
            parameter.data.view(-1, model.config.head_dim // 2)[:, -1] = bias
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder


@pytest.mark.slow
@on_the_cpu
def test_smollm2_with_a_large_bias_loses_little(tmp_path):
    """At 600, BF16 itself rounds the keys in steps of 4, and that noise alone is above the first figure."""
    data = tmp_path / "text.txt"
    data.write_text(topics["types"] + topics["specialnames"])

    def kl_by_row(model, rows):
        limits = ["--tokens", 4096, "--facts", 0, "--tool-calls", 0]
        results = json.loads(snug("eval", model, "--data", data, "--rows", rows, "--json", *limits))["results"]
        found = [results[row]["kl"]["value"] for row in rows.split(",")]
        print(f"KL of {Path(model).name}, for {rows}: {found}")
        return found

    (without_a_bias,) = kl_by_row(SMOL, "plain_cache")
    (fitted,) = kl_by_row(save_smol_with_a_bias(tmp_path / "bias-100", 100), "cache")
    assert fitted <= without_a_bias
    unfitted, fitted = kl_by_row(save_smol_with_a_bias(tmp_path / "bias-600", 600), "plain_cache,cache")
    assert fitted < unfitted / 4
