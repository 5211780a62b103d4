"""The published sizes and formats of five large models, as far as they bear on memory and on vLLM's choices."""

import json

from rig.models.published import FORMATS

_BLOCKS = FORMATS["fp8_blocks"][0]
_MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "q_lora_rank": 1536}
_MLA |= {"hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048, "num_hidden_layers": 61}
_MLA |= {"num_attention_heads": 64, "num_key_value_heads": 64, "num_experts_per_tok": 8, "n_shared_experts": 1}
_MLA |= {"n_group": 1, "topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_SPARSE = _MLA | {"n_routed_experts": 256, "first_k_dense_replace": 3, "num_nextn_predict_layers": 1}
_SPARSE |= {"index_topk": 2048, "index_head_dim": 128, "quantization_config": _BLOCKS}

_KIMI = _MLA | {"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"], "vocab_size": 163840}
_KIMI |= {"n_routed_experts": 384, "first_k_dense_replace": 1, "max_position_embeddings": 262144}
_KIMI |= {"num_nextn_predict_layers": 0, "quantization_config": FORMATS["compressed_int4"][0]}
_VISION = {"vt_hidden_size": 1152, "mm_hidden_size": 1152, "vt_intermediate_size": 4304, "vt_num_hidden_layers": 27}
_VISION |= {"vt_num_attention_heads": 16, "text_hidden_size": 7168}

_GLM = _SPARSE | {"model_type": "glm_moe_dsa", "architectures": ["GlmMoeDsaForCausalLM"], "vocab_size": 154880}
_GLM |= {"hidden_size": 6144, "intermediate_size": 12288, "num_hidden_layers": 78, "max_position_embeddings": 1 << 20}
_GLM |= {"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32}
_GLM |= {"index_topk_freq": 4, "index_skip_topk_offset": 3}

_DEEPSEEK = _SPARSE | {"model_type": "deepseek_v32", "architectures": ["DeepseekV32ForCausalLM"], "vocab_size": 129280}
_DEEPSEEK |= {
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "index_n_heads": 64,
    "n_group": 8,
    "topk_group": 4,
}
_DEEPSEEK |= {"max_position_embeddings": 163840}

_QWEN = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "vocab_size": 151936, "head_dim": 128}
_QWEN |= {"hidden_size": 2048, "intermediate_size": 6144, "moe_intermediate_size": 768, "num_hidden_layers": 48}
_QWEN |= {"num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
_ROUTERS = {"modules_to_not_convert": [f"model.layers.{layer}.mlp.gate" for layer in range(48)]}
_QWEN |= {"max_position_embeddings": 40960, "quantization_config": _BLOCKS | _ROUTERS}

_MIXTRAL = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "vocab_size": 32000, "hidden_size": 4096}
_MIXTRAL |= {"intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
_MIXTRAL |= {"num_local_experts": 8, "num_experts_per_tok": 2, "max_position_embeddings": 32768}

CONFIGS = {
    "kimi": {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"]}
    | {"text_config": _KIMI, "vision_config": _VISION},
    "glm": _GLM,
    "deepseek": _DEEPSEEK,
    "qwen": _QWEN,
    "mixtral": _MIXTRAL,
}


_LINEAR = _MLA | {"model_type": "kimi_linear", "architectures": ["KimiLinearForCausalLM"], "vocab_size": 163840}
_LINEAR |= {"hidden_size": 2304, "intermediate_size": 9216, "moe_intermediate_size": 1024, "num_hidden_layers": 2}
_LINEAR |= {"num_attention_heads": 32, "num_key_value_heads": 32, "q_lora_rank": None, "mla_use_nope": True}
_LINEAR |= {"num_experts": 256, "num_experts_per_token": 8, "num_shared_experts": 1, "first_k_dense_replace": 1}
_KDA = {"kda_layers": [1], "full_attn_layers": [2], "head_dim": 128, "num_heads": 32, "short_conv_kernel_size": 4}
_LINEAR |= {"linear_attn_config": _KDA, "max_position_embeddings": 1 << 20}

_GPT_OSS = {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "num_hidden_layers": 2}
_GPT_OSS |= {"num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}}

# Two layers of each, since only their attention is of interest.
OTHERS = {"kimi_linear": _LINEAR, "gpt_oss": _GPT_OSS}


def save_config(folder, name, **changes):
    (folder := folder / name).mkdir(parents=True, exist_ok=True)
    config = (CONFIGS | OTHERS)[name] | {"dtype": "bfloat16", "tie_word_embeddings": False} | changes
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
