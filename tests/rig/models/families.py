"""A tiny checkpoint of any model type with experts that transformers implements, and its copy in block FP8."""

import json
import re
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from rig.models.kimi_wrapper import wrap

# A configuration takes those of these that it knows.
_SIZES = {
    "vocab_size": 256,
    "vocab_size_per_layer_input": 256,
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "q_lora_rank": 128,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "mamba_num_heads": 8,
    "mamba_n_heads": 8,
    **dict.fromkeys(["intermediate_size", "intermediate_size_mlp"], 256),
    **dict.fromkeys(["moe_intermediate_size", "shared_intermediate_size", "shared_expert_intermediate_size"], 128),
    "moe_shared_expert_intermediate_size": 128,
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "top_k_experts"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace", "num_dense_layers"], 1),
}
_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_KDA = {"full_attn_layers": [4], "kda_layers": [1, 2, 3], "head_dim": 128, "num_heads": 4, "short_conv_kernel_size": 4}
# Mostly what a published config.json has and vLLM reads, and transformers does not write by itself.
_OWN = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "axk1": _ROUTER,
    "deepseek_v3": _ROUTER,
    "deepseek_v32": _ROUTER,
    "dots1": {"n_shared_experts": 1},
    "gemma4_text": {"enable_moe_block": True},
    "glm4_moe": {"head_dim": 64},
    "glm4_moe_lite": _ROUTER | {"first_k_dense_replace": 1},
    "glm_moe_dsa": _ROUTER,
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 128, "route_norm": True, "qk_norm": True},
    "kimi_linear": {"mla_use_nope": True, "linear_attn_config": _KDA, "first_k_dense_replace": 1, "q_lora_rank": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    "nemotron_h": {"layers_block_type": ["mamba", "moe", "attention", "moe"], "n_groups": 1},
}
_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 256}
_IN_FP8 = re.compile(r"(q|k|v|o|gate|up|down|out|q_a|q_b|kv_b)_proj\.|with_mqa|\.w[123]\.|wq_b|\.wk\.|in_proj_qkvz")


def _config(model_type):
    own_class = getattr(transformers, CONFIG_MAPPING_NAMES[model_type])  # vLLM replaces some of AutoConfig's.
    if model_type == "qwen3_5_moe":
        return own_class(text_config=_config("qwen3_5_moe_text"), vision_config=_VISION)
    known = own_class().to_dict()
    sizes = {name: size for name, size in _SIZES.items() if name in known}
    if "kv_lora_rank" in known:
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
        sizes.pop("head_dim", None)
    return own_class(**sizes | _OWN.get(model_type, {}))


def read(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    return json.loads((folder / "config.json").read_bytes()), tensors


def write(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def save_family(folder, model_type):
    if model_type == "kimi_k25":
        return write(folder, *wrap(folder, *read(save_family(folder, "deepseek_v3"))))
    config = _config(model_type)
    maker = (
        transformers.AutoModelForImageTextToText if model_type == "qwen3_5_moe" else transformers.AutoModelForCausalLM
    )
    maker.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    if model_type == "kimi_linear":  # transformers gives its dense layer the name of the others'.
        config, tensors = read(folder)
        write(folder, config, {name.replace(".0.block_sparse_moe.", ".0.mlp."): tensors[name] for name in tensors})
    return folder


def save_in_fp8(source, folder):
    config, tensors = read(shutil.copytree(source, folder))
    kept = []
    for name, tensor in list(tensors.items()):
        if tensor.ndim != 2 or not name.endswith(".weight"):
            continue
        if _IN_FP8.search(name):
            tensors[name] = tensor.to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.ones([-(-size // 128) for size in tensor.shape])
        else:
            kept.append(name.removesuffix(".weight"))
    blocks = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return write(folder, config | {"quantization_config": blocks | {"modules_to_not_convert": kept}}, tensors)
