"""Tiny random checkpoints of the hybrids and of the models with other experts, in their published layouts.

Each has a twin for transformers: its language model alone, in BF16.
"""

import json
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file

from rig.models.families import write
from rig.models.published import Published

_SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "initializer_range": 0.08,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
_GATED_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
_MROPE |= {"mrope_interleaved": True, "mrope_section": [3, 3, 2]}
_NEMOTRON = {
    "hybrid_override_pattern": "ME*ME",
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
    "rescale_prenorm_residual": False,
}
_KDA_AND_MLA = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "mla_use_nope": True,
    "moe_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
    "topk_group": 1,
}
_KDA = {"num_heads": 4, "head_dim": 16, "short_conv_kernel_size": 4}
_KIMI_LINEAR = _KDA_AND_MLA | {
    "linear_attn_config": _KDA | {"kda_layers": [1, 3], "full_attn_layers": [2]},
    "q_lora_rank": None,
    "qk_rope_head_dim": 32,
    "num_experts": 4,
    "num_experts_per_token": 2,
    "num_shared_experts": 1,
    "num_expert_group": 1,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
}
_GLM_FLASH = _KDA_AND_MLA | {
    "linear_attn_config": _KDA | {"kda_layers": [0, 2], "full_attn_layers": [1], "gate_lower_bound": -5.0},
    "layer_types": ["linear_attention", "deepseek_sparse_attention", "linear_attention"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "head_dim": 0,
    "q_lora_rank": 64,
    "qk_rope_head_dim": 0,
    "index_head_dim": 128,
    "index_n_heads": 32,
    "index_topk": 96,
    "index_kpool": 4,
    "indexer_rope_interleave": True,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,
    "mhc": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_router_dtype": "float32",
    "num_nextn_predict_layers": 0,
}
_GPT_OSS = {"num_hidden_layers": 2, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 32}
_GPT_OSS |= {"max_position_embeddings": 131072}
_GEMMA = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 32,
    "head_dim": 32,
    "global_head_dim": 64,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
}
_LLAMA = {"num_hidden_layers": 2, "no_rope_layers": [1, 0], "attention_chunk_size": 64, "intermediate_size_mlp": 128}
_LLAMA |= {"num_local_experts": 4, "num_experts_per_tok": 1}
_MINIMAX = {"num_hidden_layers": 2, "num_local_experts": 4, "num_experts_per_tok": 2, "rotary_dim": 32}
_MINIMAX |= {"scoring_func": "sigmoid", "use_routing_bias": True, "use_qk_norm": True}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_GLM_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128}
_GLM_VISION |= {"projection_intermediate_size": 64}


class Wrapper(NamedTuple):
    """The multimodal model around a language model."""

    architecture: str
    vision: dict
    model_prefix: str  # It takes the place of "model.".
    head_prefix: str = ""


class Family(NamedTuple):
    architecture: str
    config: dict
    wrapper: Wrapper | None = None
    is_stacked: bool = False  # Whether the published experts are, where transformers saves them apart.
    is_mxfp4: bool = False
    vision: dict | None = None  # For a language model that transformers has only within its multimodal one.


FAMILIES = {
    "Qwen3-Next": Family("Qwen3NextForCausalLM", _GATED_DELTA),
    "Qwen3.5": Family(
        "Qwen3_5MoeForCausalLM",
        _GATED_DELTA | {"rope_parameters": _MROPE},
        Wrapper(
            "Qwen3_5MoeForConditionalGeneration",
            {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128},
            "model.language_model.",
        ),
        is_stacked=True,
    ),
    "Nemotron 3": Family("NemotronHForCausalLM", _NEMOTRON),
    "Kimi Linear": Family("KimiLinearForCausalLM", _KIMI_LINEAR),
    "GLM-5.3-Flash": Family("Glm5NextForConditionalGeneration", _GLM_FLASH, vision=_GLM_VISION),
    "gpt-oss": Family("GptOssForCausalLM", _GPT_OSS, is_mxfp4=True),
    "gpt-oss in BF16": Family("GptOssForCausalLM", _GPT_OSS),
    "Gemma 4": Family(
        "Gemma4ForCausalLM",
        _GEMMA,
        Wrapper(
            "Gemma4ForConditionalGeneration",
            _VISION | {"head_dim": 16, "num_key_value_heads": 2, "position_embedding_size": 16},
            "model.language_model.",
        ),
    ),
    "Llama 4": Family(
        "Llama4ForCausalLM",
        _LLAMA,
        Wrapper(
            "Llama4ForConditionalGeneration",
            _VISION
            | {"intermediate_size": 128, "image_size": 56}
            | dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 32),
            "language_model.model.",
            "language_model.",
        ),
    ),
    "MiniMax M2": Family("MiniMaxM2ForCausalLM", _MINIMAX),
}


def _build(architecture, **fields):
    """transformers starts biases, sinks and norms at one value, which would hide a mix-up of them."""
    model_class = getattr(transformers, architecture)
    model = model_class._from_config(model_class.config_class(**fields), dtype=torch.bfloat16)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.uniform_(-4, 1)  # Some heads remember past a block.
        elif tensor.is_floating_point() and (tensor == tensor.flatten()[0]).all():
            tensor += 0.1 * torch.randn(tensor.shape)
    return model


def _saved(model, folder):
    model.save_pretrained(folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    return json.loads((folder / "config.json").read_bytes()), tensors


def _wrap(wrapper, text_config, tensors, folder):
    tied = text_config["tie_word_embeddings"]
    model = _build(
        wrapper.architecture, text_config=text_config, vision_config=wrapper.vision, tie_word_embeddings=tied
    )
    config, whole = _saved(model, folder)
    whole = {name: tensor for name, tensor in whole.items() if "language_model" not in name and "lm_head" not in name}
    for name, tensor in tensors.items():
        is_head = name.startswith("lm_head")
        whole[wrapper.head_prefix + name if is_head else wrapper.model_prefix + name.removeprefix("model.")] = tensor
    return config, whole


def _to_mxfp4(model):
    """Gives the model random MXFP4 experts. Returns them as gpt-oss stores them."""
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    stored = {}
    for name, weight in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            codes = torch.randint(16, weight.mT.shape).unflatten(-1, (-1, 32))
            exponents = torch.randint(-6, -3, codes.shape[:-1])
            weight.mT.copy_((torch.cat([sizes, -sizes])[codes] * 2.0 ** exponents[..., None]).flatten(-2))
            stored[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
            stored[f"{name}_scales"] = (exponents + 127).byte()
    return stored


def save_recent(folder, name, **changes):
    torch.manual_seed(0)
    family = FAMILIES[name]
    twin, path = folder / "twin", folder / "published"
    fields = _SIZES | family.config | changes
    if family.vision:
        fields = {"text_config": fields, "vision_config": family.vision}
    model = _build(family.architecture, **fields)
    in_mxfp4 = _to_mxfp4(model) if family.is_mxfp4 else {}
    config, tensors = _saved(model, twin)
    if in_mxfp4:
        tensors = {name: tensor for name, tensor in tensors.items() if f"{name}_blocks" not in in_mxfp4} | in_mxfp4
        config["quantization_config"] = {"quant_method": "mxfp4"}
    if name == "Kimi Linear":  # transformers saves its dense layer under the name of the sparse ones.
        tensors = {key.replace("layers.0.block_sparse_moe", "layers.0.mlp"): value for key, value in tensors.items()}
    if family.is_stacked:
        tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    if family.wrapper:
        config, tensors = _wrap(family.wrapper, fields, tensors, path)
    path.mkdir(exist_ok=True)
    write(path, config, tensors)
    return Published(str(path), str(twin), None if in_mxfp4 else 32, (1.0, 1.0))
