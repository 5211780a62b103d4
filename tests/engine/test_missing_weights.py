"""No layer is served that its checkpoint did not fill, and none is rounded that its author left out."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.model_executor.layers.fused_moe import RoutedExperts

from engine_ext.loading import completeness

from rig.commands import snug
from rig.engines import on_the_cpu, rounding_of, score, slow, start
from rig.models.checkpoints import random_tokens
from rig.models.published import MODELS
from rig.models.texts import add_tokenizer, save_text
from rig.tolerances import assert_agrees

KEEP = {"experts": "keep"}
EXPERT = r"layers\.1\.block_sparse_moe\.experts\."


def without(pattern, checkpoint, folder):
    """Copies a checkpoint to `folder`, but for the tensors whose names match."""
    shutil.copytree(checkpoint, folder, dirs_exist_ok=True)
    tensors = load_file(f"{checkpoint}/model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if not re.search(pattern, name)}
    assert len(kept) < len(tensors)
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def assert_refused(checkpoint, name, options=None, **arguments):
    message = f"has no tensor for .*{name}.*; download or export it again"
    with pytest.raises(ValueError, match=message), start(checkpoint, options, **arguments):
        pass


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        (r"layers\.1\.input_layernorm", r"layers\.1\.input_layernorm\.weight"),
        (r"layers\.1\.self_attn\.o_proj", r"layers\.1\.self_attn\.o_proj\.weight"),
        (r"layers\.0\.self_attn\.k_proj", r"layers\.0\.self_attn\.qkv_proj\.weight \(part k\)"),
        (EXPERT + r"2\.w3", r"layers\.1\..*w13_weight \(the up matrix of expert 2\)"),
        (EXPERT + r"\d\.w1", r"layers\.1\..*w13_weight \(the gate matrix of expert 0\)"),
        (EXPERT, r"layers\.1\..*w13_weight"),
        (r"layers\.1\.|model\.norm|lm_head", r"layers\.1\..*, and \d+ more"),
    ],
    ids=["norm", "linear", "fused_part", "expert_matrix", "every_gate", "every_expert", "last_shard"],
)
def test_missing_tensor_is_refused_by_name(tiny, tmp_path, pattern, name):
    assert_refused(without(pattern, tiny(), tmp_path), name)


@pytest.mark.parametrize(
    ("options", "arguments"),
    [(KEEP, {}), (None, {"quantization": "snug_guard"}), (None, {"load_format": "safetensors"})],
    ids=["kept", "guard_alone", "named_loader"],
)
def test_missing_expert_is_refused_whatever_becomes_of_the_experts(tiny, tmp_path, options, arguments):
    checkpoint = without(EXPERT + r"3\.w2", tiny(), tmp_path)
    assert_refused(checkpoint, r"w2_weight \(the down matrix of expert 3\)", options, **arguments)


@pytest.mark.parametrize(
    ("model", "pattern", "name"),
    [
        ("Qwen3-MoE", r"layers\.1\..*experts\.1\.up_proj\.weight_scale", r"w13_weight_scale.* \(the up matrix of"),
        ("Qwen3-MoE", r"layers\.1\..*o_proj\.weight_scale", r"o_proj\.weight_scale_inv"),
        ("Kimi K2.5", r"experts\.1\.down_proj\.weight_packed", r"w2_weight_packed \(the down matrix of expert 1\)"),
    ],
    ids=["fp8_expert_scale", "fp8_linear_scale", "int4_codes"],
)
def test_missing_part_of_a_quantized_checkpoint_is_refused(published, tmp_path, model, pattern, name):
    assert_refused(without(pattern, published(**MODELS[model]).path, tmp_path), name)


def test_vllms_own_switch_turns_the_check_off(tiny, tmp_path):
    checkpoint = without(r"layers\.1\.input_layernorm", tiny(), tmp_path)  # It is all ones, as a new norm's is.
    with start(checkpoint, model_loader_extra_config={"enable_weights_track": False}) as llm:
        assert_agrees(tiny(), *score(llm, random_tokens(0, 40), 4), 32, rounding_of(llm))


def test_reload_from_disk_is_checked_too(tiny, tmp_path):
    other = tiny(initializer_range=0.08)
    checkpoint = without(EXPERT + r"3\.w2", tiny(), tmp_path)
    with start(tiny()) as llm:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": other})
        assert_agrees(other, *score(llm, random_tokens(0, 40), 4), 32, rounding_of(llm))
        with pytest.raises(ValueError, match=r"has no tensor for .*w2_weight \(the down matrix of expert 3\)"):
            llm.collective_rpc("reload_weights", kwargs={"weights_path": checkpoint})


def test_loader_that_writes_past_the_rounding_is_refused(tiny, tmp_path):
    saved = shutil.copytree(tiny(), tmp_path / "saved", ignore=shutil.ignore_patterns("*.safetensors"))
    with start(tiny(), KEEP) as llm:
        llm.llm_engine.engine_core.save_sharded_state(str(saved))
    message = 'because --load-format sharded_state writes to it directly; pass .*"experts": "keep"'
    with pytest.raises(ValueError, match=message), start(str(saved), load_format="sharded_state"):
        pass


def leave_out_first_experts(model, folder):
    """As a checkpoint's author may: the first layer's experts stay in BF16."""
    shutil.copytree(model.path, folder, dirs_exist_ok=True)
    stem = "model.layers.0.mlp.experts."
    tensors = {name: value for name, value in load_file(f"{model.path}/model.safetensors").items() if stem not in name}
    wide = {name: value for name, value in load_file(f"{model.twin}/model.safetensors").items() if stem in name}
    save_file(tensors | wide, folder / "model.safetensors", {"format": "pt"})
    config = json.loads(Path(model.path, "config.json").read_text())
    quantization = config["quantization_config"]
    listed = quantization["modules_to_not_convert" if quantization["quant_method"] == "fp8" else "ignore"]
    listed += [name.removesuffix(".weight") for name in wide]
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def is_rounded(layer):
    down = dict(layer.named_parameters()).get("w2_weight")
    is_in_16_bits = down is not None and down.ndim == 3 and down.dtype == torch.bfloat16
    return not is_in_16_bits


def are_rounded(model):
    return [is_rounded(layer) for layer in model.modules() if isinstance(layer, RoutedExperts)]


@on_the_cpu
@pytest.mark.parametrize("quantization", ["compressed_int4", *slow("fp8_blocks")])
def test_experts_that_the_author_left_out_stay_out_unless_the_option_insists(published, tmp_path, quantization):
    model = published(family="qwen", quantization=quantization, moe_intermediate_size=128, head_dim=128)
    checkpoint = leave_out_first_experts(model, tmp_path)
    with start(checkpoint) as llm:
        assert llm.apply_model(are_rounded) == [[False, True]]
    with start(checkpoint, {"experts": "int4"}) as llm:
        assert llm.apply_model(are_rounded) == [[True, True]]


@on_the_cpu
@pytest.mark.slow
@pytest.mark.parametrize("has_data", [False, True])
def test_compress_leaves_them_out_too(published, tmp_path, has_data):
    model = published(family="qwen", quantization="fp8_blocks", moe_intermediate_size=128, head_dim=128)
    source = add_tokenizer(leave_out_first_experts(model, tmp_path / "source"))
    data = ["--data", save_text(tmp_path).path, "--tokens", 256, "--sample-length", 64] if has_data else []
    snug("compress", source, tmp_path / "out", *data)
    with start(str(tmp_path / "out")) as llm:
        assert llm.apply_model(are_rounded) == [[False, True]]


@on_the_cpu
def test_model_that_writes_past_the_rounding_is_refused(tiny, monkeypatch):
    """Given its BF16 experts in stacks, vLLM's gpt-oss copies them straight into their parameters."""
    monkeypatch.setattr(completeness, "needs_single_experts", lambda model: False)
    message = 'GptOssForCausalLM writes to it directly; pass .*"experts": "keep"'
    with pytest.raises(ValueError, match=message), start(tiny("gpt_oss"), max_model_len=512):
        pass
