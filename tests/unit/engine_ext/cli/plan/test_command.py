import copy
import json
import shlex
from pathlib import Path

import pytest
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from rig.commands import snug
from rig.models.full_size import CONFIGS, save_config
from rig.models.published import FORMATS
from rig.processes import run_python

GIB = 1 << 30


@pytest.fixture
def plan(tmp_path):
    def plan(name, *flags, **changes):
        folder = save_config(tmp_path, name, **changes)
        return json.loads(snug("plan", folder, "--gpu", "h200", "--tp", 8, "--json", *flags))

    return plan


def test_sizes_of_kimi_and_glm(plan):
    def row(found, key):
        return [column[key] for column in found["pools"].values()]

    assert row(plan("kimi"), "cache_bytes_per_token") == [70272, 35136]
    assert row(plan("glm"), "cache_bytes_per_token") == [92628, 47700, 53940]
    assert [round(size / GIB, 1) for size in row(plan("glm"), "model_bytes")] == [703.7, 408.2, 408.2]
    assert round(row(plan("glm", "--group-size", 128), "model_bytes")[1] / GIB, 1) == 376.6


def test_experts_that_the_author_left_out_are_counted_in_16_bits(plan):
    def model_bytes(**changes):
        return plan("qwen", **changes)["pools"]["snug"]["model_bytes"]

    quantization = copy.deepcopy(CONFIGS["qwen"]["quantization_config"])
    quantization["modules_to_not_convert"].append("model.layers.0.mlp.experts")
    weights = 128 * 3 * 2048 * 768
    assert model_bytes(quantization_config=quantization) - model_bytes() == weights * (16 - 4.5) / 8


def test_valid_sizes_follow_heads_and_groups(plan):
    valid = plan("qwen")["group_sizes_by_tensor_parallel_size"]
    assert valid == {"1": [32, 64, 128], "2": [32, 64, 128], "4": [32, 64], "8": [32]}


def test_cache_below_the_context_is_warned_of_and_its_command_fits(plan):
    found = plan("glm", "--gpu", "h100", "--group-size", 64)
    tokens = found["pools"]["snug_ds_mla"]["tokens"]  # The default on Hopper.
    assert found["warnings"][0].startswith("Without snug, the weights leave no room")
    assert (
        f"With snug, the cache holds {tokens:,} tokens, less than the model's context of 1,048,576"
        in found["warnings"][1]
    )
    parsed = make_arg_parser(FlexibleArgumentParser()).parse_args(shlex.split(found["command"])[2:])
    assert (parsed.quantization, parsed.tensor_parallel_size) == ("snug", 8)
    assert parsed.additional_config == {"snug": {"group_size": 64}}
    assert 0 <= tokens - parsed.max_model_len < 1024


def int4(*targets):
    config = copy.deepcopy(FORMATS["compressed_int4"][0])
    config["config_groups"]["group_0"]["targets"] = targets
    return config


@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
def test_int4_checkpoint_is_sized_as_snug_would_have_made_it(plan, key):
    stored = plan("mixtral", **{key: int4(r"re:(?!.*\.31\.).*block_sparse_moe\.experts\.\d+\.w[123]")})["pools"]
    rounded_at_load = plan("mixtral")["pools"]["snug"]
    assert stored["stock"]["model_bytes"] == stored["snug"]["model_bytes"] == rounded_at_load["model_bytes"]


def test_experts_that_fp8_left_out_are_16_bits(plan):
    left_out = {"modules_to_not_convert": [f"model.layers.{layer}.mlp.experts" for layer in range(48)]}
    wide = plan("qwen", quantization_config=FORMATS["fp8_blocks"][0] | left_out)
    fp8 = plan("qwen")
    grown = wide["pools"]["stock"]["model_bytes"] - fp8["pools"]["stock"]["model_bytes"]
    assert grown == pytest.approx(48 * 128 * 3 * 2048 * 768, rel=1e-3)


def test_checkpoints_own_cache_scheme_and_rope_scaling_count(plan):
    scheme = FORMATS["compressed_fp8"][0] | {"kv_cache_scheme": {"type": "float", "num_bits": 8}}
    found = plan("mixtral", quantization_config=scheme, rope_scaling={"type": "linear", "factor": 4.0})
    assert (found["pools"]["stock"]["cache"], found["model_context"]) == ("fp8_e4m3", 131072)


def test_model_that_does_not_fit_gets_no_command(plan):
    assert plan("glm", "--tp", 1)["command"] is None


@pytest.mark.parametrize(
    ("name", "flags", "changes", "message"),
    [
        ("qwen", [], {"model_type": "qwen3_next"}, "cannot account for the model type 'qwen3_next'"),
        ("mixtral", [], {"sliding_window": 4096}, "cannot account for a sliding window"),
        ("qwen", [], {"quantization_config": {"quant_method": "awq"}}, "cannot account for this awq checkpoint"),
        ("qwen", [], {"quantization_config": "fp8"}, "quantization_config is malformed"),
        ("qwen", [], {"quantization_config": int4("RoutedExperts")}, "cannot tell which layers"),
        ("qwen", [], {"quantization_config": int4("re:(")}, "quantization_config is malformed"),
        ("qwen", [], {"hidden_size": None}, '"hidden_size" must be a whole number above 0, and config.json lacks it'),
        ("qwen", [], {"hidden_size": "2048"}, "config.json has '2048'"),
        ("qwen", ["--group-size", 128], {}, r"does not divide at --tp 8 in groups of 128\. Valid: --tp 1"),
        ("qwen", ["--tp", 3], {}, "does not divide at --tp 3"),
        ("qwen", ["--tp", 0], {}, "does not divide at --tp 0"),
        ("kimi", ["--group-size", 64], {}, "INT4 already, in groups of 32; remove --group-size"),
        ("qwen", ["--gpu", "tpu"], {}, "--gpu must be h100, h200, or its memory in GiB"),
        ("qwen", ["--context", 10**6], {}, "beyond the model's 40,960 tokens"),
    ],
)
def test_what_it_cannot_account_for_is_refused(plan, name, flags, changes, message):
    with pytest.raises(SystemExit, match=message):
        plan(name, *flags, **changes)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_saved_by_an_editor_gives_the_same_plan(tmp_path, encoding):
    folder = save_config(tmp_path, "mixtral")
    path = Path(folder) / "config.json"
    clean = snug("plan", folder, "--gpu", 141)
    path.write_text(json.dumps(json.loads(path.read_bytes()), indent=2), encoding, newline="\r\n")
    assert snug("plan", folder, "--gpu", 141) == clean


@pytest.mark.parametrize(
    ("content", "message"), [(None, "Cannot read"), ('{"a', "is not JSON"), ("[]", "not a JSON object")]
)
def test_unreadable_config_names_the_cause(tmp_path, content, message):
    if content:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(SystemExit, match=message):
        snug("plan", tmp_path, "--gpu", "h100")


def test_it_imports_neither_torch_nor_vllm(tmp_path):
    code = "import sys; from engine_ext.cli.main import main; main(); print({'torch', 'vllm'} & set(sys.modules))"
    assert run_python("-c", code, "plan", save_config(tmp_path, "glm"), "--gpu", "h200").stdout.endswith("set()\n")
