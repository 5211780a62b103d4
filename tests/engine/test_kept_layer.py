"""A deep model keeps one layer's experts as the checkpoint has them."""

import json

import pytest
import torch
import transformers
from vllm.model_executor.layers.fused_moe import RoutedExperts

from engine_ext.cli.plan.text import render

from rig.commands import snug
from rig.engines import on_the_cpu, rounding_of, score, slow, start
from rig.models.checkpoints import random_tokens, save_tiny
from rig.models.published import MODELS
from rig.plans import plans_on
from rig.tolerances import assert_agrees

pytestmark = on_the_cpu

PROMPT = random_tokens(0, 60)
DEEP = {"num_hidden_layers": 16, "initializer_range": 0.04}
SOURCES = {"bf16": {"family": "qwen"} | DEEP, "fp8": MODELS["Qwen3-MoE"] | DEEP | {"moe_intermediate_size": 2048}}
WIDE_TYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}
FEW_TOKENS = ("--tokens", 256)


def wide_layers(llm):
    """The type of the experts' weights in each layer where that is not packed INT4."""

    def types(model):
        return [layer.w2_weight.dtype for layer in model.modules() if isinstance(layer, RoutedExperts)]

    (found,) = llm.apply_model(types)
    return {index: dtype for index, dtype in enumerate(found) if dtype != torch.int32}


@pytest.mark.parametrize("source", ["bf16", *slow("fp8")])
def test_flag_plan_and_plain_compression_keep_the_last_layer(published, tmp_path, log, source):
    model = published(**SOURCES[source])
    with start(model.path, max_model_len=128) as llm:
        assert wide_layers(llm) == {15: WIDE_TYPES[source]}
        tokens, logprobs = score(llm, PROMPT, 4)
        assert_agrees(model.twin, tokens, logprobs, 32, rounding_of(llm))
    clause = "those of layer 15 stay as in the checkpoint"
    assert clause in log.text

    assert clause in snug("compress", model.path, tmp_path / "out", "--plain")
    plans = plans_on("h100", {"source": [model.path], "compressed": [tmp_path / "out"]}, tmp_path)
    assert all(clause in render(plan) for plan in plans.values())
    with start(str(tmp_path / "out"), max_model_len=128) as llm:
        assert wide_layers(llm) == {15: WIDE_TYPES[source]}
        assert torch.equal(score(llm, PROMPT, 4)[1], logprobs)


@pytest.mark.slow
def test_int4_rounds_every_layer(published, tmp_path, log):
    model = published(**SOURCES["bf16"]).path
    snug("compress", model, tmp_path / "out", "--plain", "--experts", "int4")
    for checkpoint, options in ((model, {"experts": "int4"}), (str(tmp_path / "out"), None)):
        with start(checkpoint, options) as llm:
            assert not wide_layers(llm)
    assert "stay as in" not in log.text


@pytest.mark.slow
@pytest.mark.two_ranks
def test_first_pipeline_stage_reports_the_layer_of_the_last(published, capfd):
    with start(published(**SOURCES["bf16"]).path, pipeline_parallel_size=2):
        pass
    assert "those of layer 15 stay as in the checkpoint" in "".join(capfd.readouterr())


def test_compress_keeps_the_layer_that_it_measures_as_the_worst(tmp_path):
    def enlarge_a_few_neurons(tensors):
        for name in tensors:
            if ".layers.5.mlp.experts." in name and "down_proj" not in name:
                tensors[name][:2] *= 64

    source = save_tiny(tmp_path / "source", "qwen", edit=enlarge_a_few_neurons, **DEEP)
    result = json.loads(snug("compress", source, tmp_path / "out", "--json", *FEW_TOKENS))
    assert len(result["layer_errors"]) == 16
    assert result["kept_layers"] == [5]
    with start(str(tmp_path / "out")) as llm:
        assert wide_layers(llm) == {5: torch.bfloat16}


def test_fp8_layer_that_few_ranks_could_share_is_not_kept(published, tmp_path):
    source = published(**SOURCES["fp8"] | {"moe_intermediate_size": 384}).path
    assert not json.loads(snug("compress", source, tmp_path / "out", "--plain", "--json"))["kept_layers"]


def test_transformers_loads_a_deep_output_only_if_no_layer_is_kept(published, tmp_path):
    """It takes all experts to have one format. When that ends, so can the caveat in the manual and in the message."""

    def load(folder):
        dequantized = transformers.CompressedTensorsConfig(dequantize=True)
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=dequantized, output_loading_info=True
        )

    source = published(**SOURCES["bf16"]).path
    assert "--experts int4" in snug("compress", source, tmp_path / "kept", "--plain")
    with pytest.raises(RuntimeError, match="conversion of the weights"):
        load(tmp_path / "kept")
    snug("compress", source, tmp_path / "rounded", "--plain", "--experts", "int4")
    _model, report = load(tmp_path / "rounded")
    assert not any(report.values())
