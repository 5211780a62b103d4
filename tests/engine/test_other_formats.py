"""The check for missing tensors, on formats that only a GPU serves. Each has parameters that no checkpoint fills."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from rig.models.checkpoints import save_tiny
from rig.processes import run_python
from rig.stub.stub_gpus import build_driver

LINEAR = re.compile(r".*(_proj|\.w[123])\.weight")
FP8 = torch.float8_e4m3fn
GROUP = 128


def gptq(rows, columns):
    return {
        "qweight": torch.zeros(columns // 8, rows, dtype=torch.int32),
        "qzeros": torch.zeros(columns // GROUP, rows // 8, dtype=torch.int32),
        "scales": torch.ones(columns // GROUP, rows),
    }


def awq(rows, columns):
    return gptq(rows, columns) | {"qweight": torch.zeros(columns, rows // 8, dtype=torch.int32)}


def nvfp4(codes, outer_scale, *more):
    def store(rows, columns):
        scalars = {name: torch.ones(()) for name in (outer_scale, *more)}
        scales = torch.ones(rows, columns // 16).to(FP8)
        return {codes: torch.zeros(rows, columns // 2, dtype=torch.uint8), "weight_scale": scales, **scalars}

    return store


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": 16, "ignore": ["lm_head", "*.gate"]}


_FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "symmetric": True}
# Each format's `quantization_config`, and a function that gives its tensors for a matrix.
FORMATS = {
    "gptq": ({"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False, "sym": True}, gptq),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}, awq),
    "modelopt_w4a4": (modelopt("NVFP4"), nvfp4("weight", "weight_scale_2", "input_scale")),
    "modelopt_w4a16": (modelopt("W4A16_NVFP4"), nvfp4("weight", "weight_scale_2")),
    "compressed_nvfp4a16": (
        {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized", "ignore": ["lm_head", r"re:.*\.gate$"]}
        | {"config_groups": {"group_0": {"targets": ["Linear"], "weights": _FP4}}},
        nvfp4("weight_packed", "weight_global_scale"),
    ),
}
# A damaged copy of a format: the tensor that it lacks, and how the refusal names it.
DAMAGED = {
    "gptq": ("layers.1.block_sparse_moe.experts.2.w3.scales", "w13_scales (the up matrix of expert 2)"),
    "modelopt_w4a4": ("layers.1.self_attn.o_proj.input_scale", "layers.1.self_attn.o_proj.input_scale"),
}


def save(folder, name, without=None):
    quantization_config, store = FORMATS[name]
    save_tiny(folder, hidden_size=256)
    tensors = {}
    for key, weight in load_file(folder / "model.safetensors").items():
        parts = store(*weight.shape) if LINEAR.fullmatch(key) else {"weight": weight.clone()}
        tensors |= {key.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    if without:
        del tensors[f"model.{without}"]
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))


@pytest.fixture(scope="module")
def missing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    for name in FORMATS:
        save(folder / "models" / name, name)
    for name, (tensor, _) in DAMAGED.items():
        save(folder / "models" / f"damaged_{name}", name, tensor)
    driver = build_driver(folder, "sm_100")
    run_python("-m", "rig.stub.loads_on_stub_gpu", folder / "models", folder / "found.json", "--flag-only", **driver)
    found = json.loads((folder / "found.json").read_text())
    return {name: under_the_flag for name, (under_the_flag,) in found.items()}


@pytest.mark.parametrize("name", FORMATS)
def test_whole_checkpoint_lacks_nothing(missing, name):
    assert missing[name] == []


@pytest.mark.parametrize("name", DAMAGED)
def test_lost_tensor_is_still_named(missing, name):
    (found,) = missing[f"damaged_{name}"]
    _, name_in_refusal = DAMAGED[name]
    assert found.endswith(name_in_refusal)
