"""A random LoRA adapter for attention and routed experts, and the checkpoint that it makes when merged."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from rig.models.checkpoints import round_to_int4

_RANK, _TARGETS = 8, ["o_proj", "gate_proj", "up_proj", "down_proj"]


def save_adapter(folder, checkpoint, targets=_TARGETS, strength=1):
    """Returns the adapter, and the checkpoint with its experts rounded to INT4: alone, and then with the adapter."""
    torch.manual_seed(1)
    base, factors = load_file(f"{checkpoint}/model.safetensors"), {}
    base = {name: round_to_int4(weight, 32) if ".experts." in name else weight.float() for name, weight in base.items()}
    merged = dict(base)
    for name, weight in base.items():
        if re.search(rf"\.({'|'.join(targets)})\.weight", name):
            down, up = (0.2 * torch.randn(size).bfloat16() for size in ((_RANK, weight.shape[1]), (len(weight), _RANK)))
            stem = f"base_model.model.{name.removesuffix('weight')}"
            factors |= {
                f"{stem}lora_A.weight": down,
                f"{stem}lora_B.weight": (up := up * (0.1 if "o_proj" in name else strength)),
            }
            merged[name] = weight + up.float() @ down.float()
    (folder / "adapter").mkdir()
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK, "target_modules": targets}
    (folder / "adapter" / "adapter_config.json").write_text(json.dumps(config))
    save_file(factors, folder / "adapter" / "adapter_model.safetensors")
    for name, tensors in (("base", base), ("merged", merged)):
        shutil.copytree(checkpoint, folder / name)
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    return [str(folder / name) for name in ("adapter", "base", "merged")]


def rewrite(adapter):
    """Gives it other weights, in its own folder."""
    file = Path(adapter, "adapter_model.safetensors")
    save_file(
        {name: -value if "lora_B" in name else value for name, value in load_file(file).items()},
        file.with_suffix(".new"),
    )
    file.with_suffix(".new").replace(file)
