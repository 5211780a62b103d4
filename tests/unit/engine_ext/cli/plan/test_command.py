"""The expected sizes are worked out by hand. tests/engine/test_plan.py compares the plan with real engines."""

import copy
import json
import re
import shlex
from pathlib import Path

import pytest
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from rig.commands import snug
from rig.models.full_size import CONFIGS, save_config
from rig.models.published import FORMATS
from rig.plans import plans_on
from rig.processes import run_python

GIB = 1 << 30
SHALLOW = {"num_hidden_layers": 2}
QWEN_EXPERTS = 128 * 3 * 2048 * 768  # The weights in a layer.
INT4 = ["--kv-cache-dtype", "snug_int4"]
MTP = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 1}']


def int4(*targets):
    config = copy.deepcopy(FORMATS["compressed_int4"][0])
    config["config_groups"]["group_0"]["targets"] = targets
    return {"quantization_config": config}


def fp8_without(*names):
    config = copy.deepcopy(CONFIGS["qwen"]["quantization_config"])
    config["modules_to_not_convert"] += names
    return {"quantization_config": config}


# Each case's model, its flags, and the changes to its config.json.
CASES = {
    "glm": ("glm", ["--tp", 8, "--memory", 79.6, "--group-size", 64], {}),
    "glm_shallow": ("glm", ["--tp", 8], {"num_hidden_layers": 4}),
    "glm_mtp": ("glm", ["--tp", 8, *MTP], {"num_hidden_layers": 4}),
    "kimi": ("kimi", ["--tp", 8], {"text_config": CONFIGS["kimi"]["text_config"] | SHALLOW}),
    "kimi_dcp": ("kimi", ["-tp", 8, "-dcp", 4], {"text_config": CONFIGS["kimi"]["text_config"] | SHALLOW}),
    "kimi_int4": (
        "kimi",
        ["--tp", 8, "--context", 8192, *INT4],
        {"text_config": CONFIGS["kimi"]["text_config"] | SHALLOW},
    ),
    "qwen": ("qwen", [], SHALLOW),
    "qwen_padded": ("qwen", ["--tp", 8, "--moe-backend", "marlin"], SHALLOW),
    "qwen_unpadded": ("qwen", ["--tp", 8, "--moe-backend", "triton"], SHALLOW),
    "qwen_left_out": ("qwen", [], SHALLOW | fp8_without("model.layers.0.mlp.experts")),
    "qwen_replicas": ("qwen", ["--data-parallel-size", 4, "--enable-expert-parallel"], SHALLOW),
    "qwen_stages": ("qwen", ["--pipeline-parallel-size", 2], SHALLOW),
    "mixtral": ("mixtral", [], SHALLOW),
    "mixtral_int4": ("mixtral", [], SHALLOW | int4(r"re:.*block_sparse_moe\.experts\.\d+\..*")),
    "mixtral_window": ("mixtral", ["--max-num-batched-tokens", 1024], SHALLOW | {"sliding_window": 1024}),
    "mixtral_too_large": ("mixtral", ["--memory", 16], {}),
    "kimi_linear": ("kimi_linear", [], {}),
    "gpt_oss": ("gpt_oss", [], {}),
}
REFUSALS = {
    r"at --tp 8 .*group_size 128 does not divide.*Valid: --tp 1": ("qwen", ["--tp", 8, "--group-size", 128], SHALLOW),
    r"at --tp 3 .*attention heads \(32\) must be divisible": ("qwen", ["--tp", 3], SHALLOW),
    "4-bit cache does not support sparse MLA": ("glm", ["--tp", 8, *INT4], {}),
    "must be at least 1": ("qwen", ["--tp", 0], {}),
    "together they may take 1,024 GPUs": ("qwen", ["--tp", 8, "-dp", 10**6], {}),
    "beyond the model's 40,960 tokens": ("qwen", ["--context", 10**6], SHALLOW),
    "remove --quantization": ("qwen", ["--quantization", "fp8"], {}),
    "vLLM cannot build this model.*hidden_size": ("qwen", [], {"hidden_size": "2048"}),
    "vLLM cannot build this model.*Unheard": ("qwen", [], {"architectures": ["Unheard"], "model_type": "Unheard"}),
}


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    cases = {
        case: [save_config(tmp_path_factory.mktemp("model"), name, **changes), *flags]
        for case, (name, flags, changes) in (CASES | REFUSALS).items()
    }
    edited = Path(save_config(tmp_path_factory.mktemp("model"), "mixtral", **SHALLOW)) / "config.json"
    edited.write_text(json.dumps(json.loads(edited.read_bytes()), indent=2), "utf-16", newline="\r\n")
    cases |= {"edited": [edited.parent], "file": [edited]}
    return plans_on("h200", cases, tmp_path_factory.mktemp("plans"))


def row(plan, key):
    return {name: column[key] for name, column in plan["pools"].items()}


def with_snug(plan, key):
    return plan["pools"]["snug"][key]


def test_sizes_of_glm_beside_stock_vllm_with_an_fp8_cache(plans):
    indexers = 21 * (128 + 4)
    assert row(plans["glm"], "cache_bytes_per_token") == {
        "stock": 78 * 576 * 2 + indexers,
        "stock_fp8": 78 * 656 + indexers,
        "snug": 78 * 576 + indexers,
        "snug_ds_mla": 78 * 656 + indexers,
    }
    assert round(plans["glm"]["pools"]["stock"]["model_bytes"] / GIB, 1) == 703.7
    assert plans["glm"]["kept_layers"] == [77]


def test_int4_checkpoint_gains_nothing_over_stock_vllm_with_an_fp8_cache(plans):
    tokens = row(plans["kimi"], "tokens")
    assert tokens["stock"] * 2 == pytest.approx(tokens["stock_fp8"], rel=1e-4)
    assert tokens["snug"] / tokens["stock_fp8"] == pytest.approx(1152 / (1152 + 17), rel=1e-3)  # The guard's share.


def test_4_bit_cache_counts_its_scales_and_its_recent_tokens(plans):
    slot_bytes = 512 // 2 + 64 + 4
    blocks = 8192 // 64 + 5  # The latest 64 tokens lie in five recent blocks.
    assert with_snug(plans["kimi_int4"], "cache") == "snug_int4"
    assert with_snug(plans["kimi_int4"], "cache_bytes_per_token") == round(2 * slot_bytes * 64 * blocks / 8192)
    tokens = row(plans["kimi_int4"], "tokens")
    assert tokens["snug"] > 3.2 * tokens["stock"]


def test_drafter_adds_its_weights_and_its_cache_but_the_whole_model_has_it_anyway(plans):
    without, drafting = plans["glm_shallow"], plans["glm_mtp"]
    assert with_snug(drafting, "model_bytes") == with_snug(without, "model_bytes")
    assert with_snug(drafting, "cache_bytes_per_token") - with_snug(without, "cache_bytes_per_token") == 576 + 132
    experts = 256 * 3 * 6144 * 2048 * 4.5 / 8 / 8  # On each of eight ranks.
    grown = with_snug(drafting, "weight_bytes_per_gpu") - with_snug(without, "weight_bytes_per_gpu")
    assert experts < grown < 1.4 * experts


def test_context_parallelism_divides_the_cache(plans):
    assert with_snug(plans["kimi_dcp"], "cache_bytes_per_token") == 2 * 576 // 4


def test_expert_parallelism_divides_the_experts_and_each_replica_has_a_cache(plans):
    one, four = plans["qwen"], plans["qwen_replicas"]
    saved = with_snug(one, "weight_bytes_per_gpu") - with_snug(four, "weight_bytes_per_gpu")
    assert saved == pytest.approx(2 * QWEN_EXPERTS * 4.5 / 8 * 3 / 4, rel=0.001)
    assert with_snug(four, "tokens") == pytest.approx(4 * with_snug(one, "tokens"), rel=0.01)


def test_pipeline_stage_holds_its_own_layers(plans):
    for key in ("weight_bytes_per_gpu", "cache_bytes_per_token"):
        assert with_snug(plans["qwen_stages"], key) == pytest.approx(with_snug(plans["qwen"], key) / 2, rel=0.01)


def test_kernels_padding_counts(plans):
    """Marlin pads a rank's 96 intermediate columns to 128."""
    padded, unpadded = (with_snug(plans[case], "weight_bytes_per_gpu") for case in ("qwen_padded", "qwen_unpadded"))
    assert padded - unpadded == 2 * 128 * 3 * 2048 * 32 * 4.5 / 8


def test_window_holds_only_its_own_tokens_and_those_of_the_steps_in_flight(plans):
    ratio = with_snug(plans["mixtral_window"], "tokens") / with_snug(plans["mixtral"], "tokens")
    assert ratio == pytest.approx(32768 / (3 * 1024 + 64), rel=0.001)  # A window may start inside a block of 64.


def test_recurrent_states_count_and_a_cache_that_cannot_be_fp8_has_no_column(plans):
    plan = plans["kimi_linear"]
    assert row(plan, "cache") == {"stock": "16-bit", "snug": "16-bit"}
    assert "cannot serve it with --kv-cache-dtype fp8: this model then needs FP8 prefill" in plan["warnings"][0]
    state_bytes = 32 * 128 * 128 * 4
    assert (with_snug(plan, "cache_bytes_per_token") - 576 * 2) * plan["context"] > state_bytes


def test_mxfp4_experts_are_kept(plans):
    assert len(set(row(plans["gpt_oss"], "model_bytes").values())) == 1
    assert plans["gpt_oss"]["kept_layers"] == []


def test_experts_that_the_author_left_out_are_counted_in_16_bits(plans):
    grown = with_snug(plans["qwen_left_out"], "model_bytes") - with_snug(plans["qwen"], "model_bytes")
    assert grown == QWEN_EXPERTS * (16 - 4.5) / 8


def test_int4_checkpoint_is_sized_as_snug_would_have_made_it(plans):
    rounded_at_load = with_snug(plans["mixtral"], "model_bytes")
    assert row(plans["mixtral_int4"], "model_bytes") == pytest.approx(
        dict.fromkeys(("stock", "stock_fp8", "snug"), rounded_at_load), rel=1e-5
    )


def test_valid_sizes_follow_heads_and_groups(plans):
    valid = plans["qwen"]["group_sizes_by_tensor_parallel_size"]
    assert valid == {"1": [32, 64, 128], "2": [32, 64, 128], "4": [32, 64], "8": [32]}


def test_cache_below_the_context_is_warned_of_and_its_command_fits(plans):
    plan = plans["glm"]
    tokens = plan["pools"]["snug_ds_mla"]["longest_request"]  # The default on Hopper.
    assert plan["warnings"][0].startswith("Without snug, the weights leave no room")
    assert f"a request of {tokens:,} tokens, less than the model's context of 1,048,576" in plan["warnings"][1]
    parsed = make_arg_parser(FlexibleArgumentParser()).parse_args(shlex.split(plan["command"])[2:])
    assert (parsed.quantization, parsed.tensor_parallel_size) == ("snug", 8)
    assert parsed.additional_config == {"snug": {"group_size": 64}}
    assert 0 <= tokens - parsed.max_model_len < 1024


def test_model_that_does_not_fit_gets_the_smallest_layout_that_does(plans):
    """It has 28.5 GiB of weights, and each GPU has 8.7 GiB for them."""
    plan = plans["mixtral_too_large"]
    assert plan["command"] is None
    assert plan["smallest_layout"] == {"tensor_parallel_size": 4, "pipeline_parallel_size": 1}
    assert plans["mixtral"]["smallest_layout"] is None


@pytest.mark.parametrize("case", ["edited", "file"])
def test_config_saved_by_an_editor_gives_the_same_plan(plans, case):
    assert plans[case]["pools"] == plans["mixtral"]["pools"]


@pytest.mark.parametrize("message", REFUSALS)
def test_what_vllm_refuses_is_refused_with_its_cause(plans, message):
    assert re.search(message, plans[message])


@pytest.mark.parametrize(
    ("name", "flags", "changes", "message"),
    [
        ("qwen", [], {"quantization_config": "fp8"}, "quantization_config is malformed"),
        ("qwen", [], {"num_hidden_layers": 10**9}, '"num_hidden_layers": 1000000000, and the limit is 1,024'),
        ("kimi", ["--group-size", 64], {}, "INT4 already, in groups of 32; remove --group-size"),
        ("qwen", ["--gpu", "tpu"], {}, "--gpu must be a100-40gb, .*b300, cpu, or a Hopper GPU's memory in GiB"),
        ("qwen", ["--gpu", "cpu"], {}, "needs --memory"),
    ],
)
def test_bad_input_is_refused_before_vllm_is_imported(tmp_path, name, flags, changes, message):
    with pytest.raises(SystemExit, match=message):
        snug("plan", save_config(tmp_path, name, **changes), "--gpu", "h200", *flags)


@pytest.mark.parametrize(
    ("content", "message"), [(None, "Cannot read"), ('{"a', "is not JSON"), ("[]", "not a JSON object")]
)
def test_unreadable_config_names_the_cause(tmp_path, content, message):
    if content:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(SystemExit, match=message):
        snug("plan", tmp_path, "--gpu", "h100")


@pytest.mark.parametrize("gpu", ["b300", pytest.param("a100", marks=pytest.mark.slow)])
def test_command_prints_a_table_and_keeps_vllm_out_of_its_own_process(tmp_path, gpu):
    code = "import sys; from engine_ext.cli.main import main; main(); print({'torch', 'vllm'} & set(sys.modules))"
    printed = run_python("-c", code, "plan", save_config(tmp_path, "mixtral", **SHALLOW), "--gpu", gpu).stdout
    assert re.search(r"Cache bytes a token, per GPU +8,192 +4,096 +4,096\n", printed)
    assert printed.endswith("--quantization snug --gpu-memory-utilization 0.92\nset()\n")
