"""The published sizes and formats of large models, as far as they bear on memory and on vLLM's choices."""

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
_LINEAR |= {"hidden_size": 2304, "intermediate_size": 9216, "moe_intermediate_size": 1024, "num_hidden_layers": 27}
_LINEAR |= {"num_attention_heads": 32, "num_key_value_heads": 32, "q_lora_rank": None, "mla_use_nope": True}
_LINEAR |= {"num_experts": 256, "num_experts_per_token": 8, "num_shared_experts": 1, "first_k_dense_replace": 1}
_KDA = {"head_dim": 128, "num_heads": 32, "short_conv_kernel_size": 4, "full_attn_layers": [*range(4, 27, 4), 27]}
_KDA |= {"kda_layers": [layer for layer in range(1, 27) if layer % 4]}
_LINEAR |= {"linear_attn_config": _KDA, "max_position_embeddings": 1 << 20}

_GPT_OSS = {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "num_hidden_layers": 24}
_GPT_OSS |= {"num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}}

_GATED_DELTA = {"hidden_size": 2048, "head_dim": 256, "num_attention_heads": 16, "num_key_value_heads": 2}
_GATED_DELTA |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "moe_intermediate_size": 512}
_NEXT = _GATED_DELTA | {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"]}
_NEXT |= {"num_hidden_layers": 48, "num_experts": 512, "num_experts_per_tok": 10, "max_position_embeddings": 1 << 18}
_QWEN_3_5 = _GATED_DELTA | {"num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8}

_NEMOTRON = {"model_type": "nemotron_h", "architectures": ["NemotronHForCausalLM"], "hidden_size": 2688}
_NEMOTRON |= {"hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME", "num_hidden_layers": 52}
_NEMOTRON |= {"mamba_num_heads": 64, "mamba_head_dim": 64, "num_key_value_heads": 2, "max_position_embeddings": 1 << 18}
_NEMOTRON |= {"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
_NEMOTRON |= {"moe_shared_expert_intermediate_size": 3712, "routed_scaling_factor": 2.5}

_FLASH = _MLA | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 45, "vocab_size": 154880}
_FLASH |= {"qk_nope_head_dim": 256, "qk_rope_head_dim": 0, "v_head_dim": 256, "mla_use_nope": True, "mhc": True}
_FLASH |= {"n_routed_experts": 288, "first_k_dense_replace": 3, "swiglu_limit": 10.0}
_FLASH |= {"index_head_dim": 128, "index_n_heads": 32, "index_topk": 2048, "index_kpool": 4}
_FLASH |= {"indexer_rope_interleave": True, "moe_router_dtype": "float32", "head_dim": 0}
_FLASH["layer_types"] = (["linear_attention"] * 3 + ["deepseek_sparse_attention"]) * 11 + ["linear_attention"]
_FLASH["linear_attn_config"] = _KDA | {
    "num_heads": 64,
    "gate_lower_bound": -5.0,
    "full_attn_layers": [*range(3, 45, 4)],
}
_FLASH["linear_attn_config"]["kda_layers"] = [layer for layer in range(45) if layer % 4 != 3]

_GEMMA = {"hidden_size": 2816, "intermediate_size": 2112, "num_hidden_layers": 30, "sliding_window": 1024}
_GEMMA |= {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2}
_GEMMA |= {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "enable_moe_block": True}
_GEMMA |= {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}

_LLAMA = {"hidden_size": 5120, "intermediate_size": 8192, "num_hidden_layers": 48, "num_local_experts": 16}

_MINIMAX = {"model_type": "minimax_m2", "architectures": ["MiniMaxM2ForCausalLM"], "num_hidden_layers": 62}
_MINIMAX |= {"hidden_size": 3072, "intermediate_size": 1536, "num_local_experts": 256, "rotary_dim": 64}
_MINIMAX |= {"scoring_func": "sigmoid", "use_routing_bias": True, "use_qk_norm": True}
_MINIMAX |= {"quantization_config": _BLOCKS | {"modules_to_not_convert": ["gate", "lm_head"]}}


def _multimodal(model_type, architecture, text_config, **others):
    return {"model_type": model_type, "architectures": [architecture], "text_config": text_config} | others


# A field that is left out has the published value as its default.
RECENT = {
    "Qwen3-Next": _NEXT,
    "Qwen3.5": _multimodal("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", _QWEN_3_5),
    "Nemotron 3": _NEMOTRON,
    "Kimi Linear": _LINEAR,
    "GLM-5.3-Flash": _multimodal("glm5_next", "Glm5NextForConditionalGeneration", _FLASH, quantization_config=_BLOCKS),
    "gpt-oss": _GPT_OSS,
    "Gemma 4": _multimodal("gemma4", "Gemma4ForConditionalGeneration", _GEMMA, vision_config={}),
    "Llama 4": _multimodal("llama4", "Llama4ForConditionalGeneration", _LLAMA),
    "MiniMax M2": _MINIMAX,
}

# Two layers of each, since only their attention is of interest.
_TWO_KINDS = _KDA | {"kda_layers": [1], "full_attn_layers": [2]}
_SHALLOW = {
    "kimi_linear": _LINEAR | {"num_hidden_layers": 2, "linear_attn_config": _TWO_KINDS},
    "gpt_oss": _GPT_OSS | {"num_hidden_layers": 2},
}


def save_config(folder, name, **changes):
    (folder := folder / name).mkdir(parents=True, exist_ok=True)
    config = (CONFIGS | RECENT | _SHALLOW)[name] | {"dtype": "bfloat16", "tie_word_embeddings": False} | changes
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
