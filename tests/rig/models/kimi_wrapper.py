"""Kimi K2.5's multimodal wrapper, with a tiny vision tower, around a language model."""

import json

import torch

from rig.models.texts import MEDIA_TOKEN, add_tokenizer

_WIDTH, _PATCH = 64, 14


def _vision_tensors(hidden):
    block, merged = "vision_tower.encoder.blocks.0", 4 * _WIDTH
    shapes = {f"{block}.{name}": (_WIDTH, _WIDTH) for name in ("wo", "mlp.fc0", "mlp.fc1")}
    norms = f"{block}.norm0", f"{block}.norm1", "vision_tower.encoder.final_layernorm", "mm_projector.pre_norm"
    shapes |= dict.fromkeys(norms, (_WIDTH,)) | {f"{block}.wqkv": (3 * _WIDTH, _WIDTH)}
    shapes |= {"mm_projector.proj.0": (merged, merged), "mm_projector.proj.2": (hidden, merged)}
    shapes["vision_tower.patch_embed.proj"] = (_WIDTH, 3, _PATCH, _PATCH)
    tensors = {f"{name}.weight": torch.randn(shape) * (1 if name in norms else 0.1) for name, shape in shapes.items()}
    tensors |= {f"{name}.bias": torch.zeros(shape[0]) for name, shape in shapes.items()}
    tensors["vision_tower.patch_embed.pos_emb.weight"] = torch.randn(64, 64, _WIDTH)
    return {name: tensor.bfloat16() for name, tensor in tensors.items()}


def wrap(folder, config, tensors):
    """Saves the tokenizer and the image processor's settings, and returns the new configuration and tensors."""
    add_tokenizer(folder)
    images = {"patch_size": _PATCH, "merge_kernel_size": 2, "temporal_merge_kernel_size": 4, "in_patch_limit": 256}
    images |= {"patch_limit_on_one_side": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    images |= dict.fromkeys(["fixed_output_tokens", "in_patch_limit_each_frame", "in_patch_limit_video"])
    (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": images}))

    vision = dict.fromkeys(["hidden_size", "mm_hidden_size", "intermediate_size"], _WIDTH)
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "text_hidden_size": config["hidden_size"]}
    wrapper = {"architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25", "dtype": "bfloat16"}
    wrapper |= {"text_config": config | {"model_type": "kimi_k2"}, "vision_config": vision}
    wrapper |= {"tie_word_embeddings": False, "media_placeholder_token_id": MEDIA_TOKEN}
    inner = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    return wrapper, inner | _vision_tensors(config["hidden_size"])
