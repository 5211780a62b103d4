"""Every command refuses a checkpoint that is not whole, or not for it, by its true cause and before it writes."""

import functools
import json
import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file

from quant_methods.offline.checkpoint.experts import MATRICES_OF_STACK
from quant_methods.offline.checkpoint.shards import INDEX

from rig.commands import snug
from rig.models.checkpoints import add_mtp_layer, save_tiny
from rig.models.families import read, save_family, write
from rig.models.published import MODELS, save_published
from rig.models.texts import add_tokenizer, save_text

SMALL = ["--tokens", 256, "--sample-length", 32]
SOURCES = {
    "qwen": lambda folder: save_tiny(folder, "qwen"),
    "mixtral": lambda folder: save_tiny(folder, "moe"),
    "granite": lambda folder: save_tiny(folder, "granite"),
    "mtp": lambda folder: save_tiny(folder, "mla", edit=add_mtp_layer),
    "fp8": lambda folder: save_published(folder, **MODELS["Qwen3-MoE"]).path,
    "kimi": lambda folder: save_published(folder, **MODELS["Kimi K2.5"]).path,
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return functools.cache(lambda name: Path(add_tokenizer(SOURCES[name](tmp_path_factory.mktemp(name)))))


def refusal(command, model, folder):
    """The message with which a command refuses a model. It must have written nothing."""
    data = ["--data", save_text(folder).path, *SMALL]
    output = folder / "output" / "new"
    arguments = {
        "compress": ["compress", model, output],
        "compress --data": ["compress", model, output, *data],
        "calibrate": ["calibrate", model, *data, "--output", output],
        "eval": ["eval", model, *data, "--kv-cache-dtype", "bfloat16"],  # Refused too, but only as an engine starts.
    }
    with pytest.raises(SystemExit) as stop:
        snug(*arguments[command])
    assert not output.parent.exists()
    return str(stop.value)


every_command = pytest.mark.parametrize("command", ["compress", "compress --data", "calibrate", "eval"])


@every_command
@pytest.mark.parametrize(
    ("source", "lost"),
    [
        ("qwen", "model.norm.weight"),
        ("qwen", "lm_head.weight"),
        ("qwen", "model.layers.1.self_attn.k_norm.weight"),
        ("qwen", "model.layers.1.mlp.experts.2.up_proj.weight"),
        ("qwen", "model.layers.0.mlp.experts.3."),
        ("qwen", "model.layers.1."),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.3.w2.weight"),
        ("granite", "model.layers.1.block_sparse_moe.input_linear.weight"),
        ("mtp", "model.layers.0.mlp.gate.e_score_correction_bias"),
        ("mtp", "model.layers.2.eh_proj.weight"),
        ("mtp", "model.layers.2.mlp.experts.3."),
        ("fp8", "model.layers.1.mlp.experts.0.down_proj.weight_scale_inv"),
        ("fp8", "model.layers.0.self_attn.q_proj.weight_scale_inv"),
        ("kimi", "language_model.model.layers.1.mlp.experts.1.gate_proj.weight_scale"),
        ("kimi", "language_model.model.layers.1.mlp.experts.3."),
        ("kimi", "vision_tower.encoder.blocks.0.wqkv.weight"),
    ],
)
def test_missing_tensor_is_refused_by_name(whole, tmp_path, command, source, lost):
    model = shutil.copytree(whole(source), tmp_path / "model")
    config, tensors = read(model)
    gone = {name for name in tensors if name.startswith(lost)}
    write(model, config, {name: tensor for name, tensor in tensors.items() if name not in gone})
    named = re.search(r"lacks the tensor (\S+?)\.? ", refusal(command, model, tmp_path))
    assert named
    assert named[1] in gone


@every_command
def test_last_shard_lost_with_its_index_is_refused(whole, tmp_path, command):
    model = shutil.copytree(whole("qwen"), tmp_path / "model")
    _, tensors = read(model)
    (model / "model.safetensors").unlink()
    first = {name: tensor for name, tensor in tensors.items() if name < "model.layers.1.self_attn"}
    save_file(first, model / "model-00001-of-00002.safetensors")
    assert "lacks the tensor model.layers.1.self_attn." in refusal(command, model, tmp_path)


@every_command
@pytest.mark.parametrize(
    ("source", "changes", "finding"),
    [
        ("qwen", {"hidden_size": 64}, r"has the shape \[.*128\], and it describes \[.*64\]"),
        ("qwen", {"vocab_size": 512}, r"has the shape \[256, 128\], and it describes \[512, 128\]"),
        ("qwen", {"moe_intermediate_size": 64}, r"experts.0.\w+.weight has the shape"),
        ("qwen", {"num_hidden_layers": 1}, "it describes 1 layers, and they have model.layers.1."),
        ("mixtral", {"num_local_experts": 2}, r"gate.weight has the shape \[4, 128\]"),
        ("fp8", {"quantization_config": None}, "it has no quantization_config"),
        (
            "fp8",
            {
                "quantization_config": {
                    "quant_method": "fp8",
                    "activation_scheme": "dynamic",
                    "weight_block_size": [64, 64],
                }
            },
            "weight_scale_inv has the shape",
        ),
    ],
)
def test_config_of_another_model_is_named_as_the_cause(whole, tmp_path, command, source, changes, finding):
    model = shutil.copytree(whole(source), tmp_path / "model")
    config, tensors = read(model)
    write(model, config | changes, tensors)
    assert re.search(f"config.json .* does not match its weights: .*{finding}", refusal(command, model, tmp_path))


def test_eval_checks_the_compressed_checkpoint_too(whole, tmp_path):
    model = whole("granite")
    out = tmp_path / "out"
    lost = "model.layers.1.block_sparse_moe.experts.3."
    data = ["--data", save_text(tmp_path).path, *SMALL]
    snug("compress", model, out, "--plain")
    snug("calibrate", out, *data, "--output", tmp_path / "whole")
    (shard,) = out.glob("*.safetensors")
    save_file({name: tensor.clone() for name, tensor in load_file(shard).items() if lost not in name}, shard)
    (out / INDEX).unlink()
    with pytest.raises(SystemExit, match=f"lacks the tensor .*{lost.removeprefix('model.')}"):
        snug("eval", model, *data, "--compressed", out, "--kv-cache-dtype", "bfloat16")


def test_kimi_without_its_tower_is_whole(whole, tmp_path):
    model = shutil.copytree(whole("kimi"), tmp_path / "model")
    config, tensors = read(model)
    write(model, config, {name: tensor for name, tensor in tensors.items() if name.startswith("language_model.")})
    printed = snug("calibrate", model, "--data", save_text(tmp_path).path, *SMALL, "--output", tmp_path / "c")
    assert "2 layers" in printed


@pytest.mark.slow
def test_compress_tries_an_unknown_type_in_vllm_and_refuses_what_would_not_load(tmp_path):
    """vLLM's Granite 4 takes single experts only as gate_proj, up_proj and down_proj."""
    model = save_family(tmp_path / "model", "granitemoehybrid")
    with mock.patch.dict(MATRICES_OF_STACK, input_linear=("w1", "w3"), output_linear=("w2",)):
        message = refusal("compress", model, tmp_path)
    assert "vLLM would not load this granitemoehybrid model with INT4 experts: " in message


def test_calibrate_says_that_a_compressed_cache_needs_none(tmp_path):
    model = save_family(tmp_path / "model", "deepseek_v4")
    config, tensors = read(model)
    write(model, config | {"compress_ratios": [0, 4, 128, 4]}, tensors)
    assert "needs no calibration" in refusal("calibrate", add_tokenizer(model), tmp_path)


@pytest.mark.parametrize("name", ["tokenizer_config.json", "config.json"])
def test_deep_nesting_in_a_tokenizer_or_config_is_named(whole, tmp_path, name):
    model = shutil.copytree(whole("qwen"), tmp_path / "model")
    (model / name).write_text('{"a": ' + "[" * 100_000 + "]" * 100_000 + "}")
    assert "its brackets are nested more than 100 deep" in refusal("calibrate", model, tmp_path)


def test_missing_tokenizer_is_named_and_the_data_not_blamed(tmp_path):
    assert "lacks its tokenizer's files" in refusal("calibrate", save_tiny(tmp_path / "model", "qwen"), tmp_path)


def test_deep_nesting_in_a_calibration_is_named(whole, tmp_path):
    file = tmp_path / "c"
    save_file({}, file, {"snug": '{"a": ' + "[" * 100_000 + "]" * 100_000 + "}"})
    with pytest.raises(SystemExit, match="in its header, its brackets are nested"):
        snug("eval", whole("qwen"), "--data", save_text(tmp_path).path, "--calibration", file)


def test_calibrate_prints_flags_that_a_shell_reads_back(whole, tmp_path):
    output = tmp_path / """it's "new" $HOME"""
    printed = snug("calibrate", whole("qwen"), "--data", save_text(tmp_path).path, *SMALL, "--output", output)
    assert json.loads(shlex.split(printed.splitlines()[-1])[-1]) == {"snug": {"calibration": str(output)}}
