"""NVFP4 experts are read for a calibration as compressed-tensors decompresses them."""

import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8

from quant_methods.offline.checkpoint.shards import Shards
from quant_methods.offline.checkpoint.weights import Weights

from rig.models.checkpoints import save_tiny
from rig.models.families import read, write

MODULE = "model.layers.0.mlp.experts.0.down_proj"
SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.mark.parametrize(
    ("quantization", "codes_name", "whole_scale"),
    [
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "weight", {"weight_scale_2": 0.25}),
        (
            {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"},
            "weight_packed",
            {"weight_global_scale": 4.0},
        ),
    ],
)
def test_nvfp4_matrix_has_both_of_its_scales(tmp_path, quantization, codes_name, whole_scale):
    save_tiny(tmp_path, "qwen")
    config, tensors = read(tmp_path)
    rows, columns = tensors.pop(f"{MODULE}.weight").shape
    values = torch.cat([SIZES, -SIZES])[torch.randint(16, (rows, columns))]
    scales = torch.rand(rows, columns // 16).to(torch.float8_e4m3fn)
    stored = {codes_name: pack_fp4_to_uint8(values), "weight_scale": scales}
    stored |= {name: torch.tensor(scale) for name, scale in whole_scale.items()}
    config["quantization_config"] = quantization
    write(tmp_path, config, tensors | {f"{MODULE}.{name}": tensor for name, tensor in stored.items()})

    found = Weights(Shards(str(tmp_path), None), config).expert_matrix(MODULE)

    assert torch.equal(found, values * scales.float().repeat_interleave(16, 1) / 4)
