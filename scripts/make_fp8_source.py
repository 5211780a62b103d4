"""Writes Granite with its experts in block FP8, as Kimi and GLM are published, to measure what rounding twice costs."""

import argparse
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from engine_ext.cli.configs import read_config
from quant_methods.offline.checkpoint.shards import Shards
from quant_methods.offline.checkpoint.weights import Weights

_BLOCK = 128
_FP8_MAX = 448


def in_block_fp8(module: str, matrix: torch.Tensor) -> dict[str, torch.Tensor]:
    blocks = matrix.float().unflatten(1, (-1, _BLOCK)).unflatten(0, (-1, _BLOCK))
    scales = blocks.abs().amax((1, 3), keepdim=True) / _FP8_MAX
    codes = (blocks / scales).to(torch.float8_e4m3fn).view(matrix.shape)
    return {f"{module}.weight": codes, f"{module}.weight_scale_inv": scales[:, 0, :, 0].contiguous()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    args = parser.parse_args()
    config = read_config(args.model)
    source = Shards(args.model)
    weights = Weights(source, config)
    args.folder.mkdir(parents=True)

    tensors: dict[str, torch.Tensor] = {}
    left_out = []
    for name in source.tensors:
        if name in weights.expert_tensors:
            for module in weights.expert_tensors[name]:
                tensors |= in_block_fp8(module, weights.expert_matrix(module))
        else:
            tensors[name] = source.read(name).clone()
            left_out.append(name.removesuffix(".weight"))
    save_file(tensors, args.folder / "model.safetensors", {"format": "pt"})

    for path in source.companions():
        shutil.copyfile(source.folder / path, args.folder / path)
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [_BLOCK, _BLOCK],
        "modules_to_not_convert": left_out,
    }
    (args.folder / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main()
