"""Whatever `snug compress` writes, vLLM loads: stock or with the flag, for an H100."""

import json
import re
import shutil
from unittest import mock

import pytest
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from quant_methods.offline.compression.scheme import MODEL_TYPES

from rig.commands import snug
from rig.models.families import save_family, save_in_fp8
from rig.models.published import MODELS, save_published
from rig.models.recent import save_recent
from rig.processes import run_python
from rig.stub.stub_gpus import build_driver

# vLLM does not load the FP8 sources that the tests make of the first two, so their outputs would show nothing.
# Stacked experts have no form in block FP8.
STACKED = ("gemma4", "gemma4_text", "llama4", "llama4_text")
ONLY_BF16 = ("kimi_linear", "phimoe", "granitemoe", "granitemoeshared", *STACKED)
FEW_TOKENS = ("--tokens", 64)
WIDE_FP8 = MODELS["Qwen3-MoE"] | {"moe_intermediate_size": 2048}
# These keep a layer.
DEEP = {"deep": {"family": "qwen"}, "deep-granite": {"family": "granite"}, "deep-fp8": WIDE_FP8}
CASES = [*MODEL_TYPES, *DEEP, *(f"{name}-fp8" for name in MODEL_TYPES if name not in ONLY_BF16)]


def save_source(folder, model_type):
    multimodal = {"gemma4": "Gemma 4", "llama4": "Llama 4"}
    return (
        save_recent(folder, multimodal[model_type]).path
        if model_type in multimodal
        else save_family(folder, model_type)
    )


@pytest.fixture(scope="module")
def not_loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    for name in MODEL_TYPES:
        source = save_source(folder / "sources" / name, name)
        snug("compress", source, folder / "outputs" / name, *FEW_TOKENS)
        if name not in ONLY_BF16:
            in_fp8 = save_in_fp8(source, folder / "sources" / "fp8")
            snug("compress", in_fp8, folder / "outputs" / f"{name}-fp8", *FEW_TOKENS)
        shutil.rmtree(folder / "sources")
    for name in DEEP:
        source = save_published(folder / "sources", **DEEP[name], num_hidden_layers=16).path
        snug("compress", source, folder / "outputs" / name, "--plain")
        shutil.rmtree(folder / "sources")
    run_python(
        "-m", "rig.stub.loads_on_stub_gpu", folder / "outputs", folder / "found.json", **build_driver(folder, "sm_90")
    )
    shutil.rmtree(folder / "outputs")
    return json.loads((folder / "found.json").read_bytes())


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_parameter_of_vllms_model_gets_its_tensor(not_loaded, case):
    assert not_loaded[case] == [[], []]


def test_fp8_checkpoint_whose_author_left_out_every_expert_is_refused(tmp_path):
    source = save_in_fp8(save_family(tmp_path / "bf16", "granitemoe"), tmp_path / "fp8")
    with pytest.raises(SystemExit, match="left every expert in 16 bits; give the BF16 checkpoint"):
        snug("compress", source, tmp_path / "out")


def test_model_that_cannot_run_data_is_rounded_plainly_and_told_so(tmp_path):
    source = save_family(tmp_path / "source", "qwen3_moe")
    with mock.patch.dict(CONFIG_MAPPING_NAMES):
        del CONFIG_MAPPING_NAMES["qwen3_moe"]
        printed = snug("compress", source, tmp_path / "out")
    assert re.search("The rounding is plain, because .* qwen3_moe model: transformers .* does not implement", printed)
