"""Tiny random checkpoints, and transformers as the reference for any checkpoint."""

import inspect

import torch
import transformers
from safetensors.torch import load_file, save_file

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 256

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,  # Large enough for the context to matter.
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_MLA = {
    "num_key_value_heads": 4,
    "head_dim": 64,
    "q_lora_rank": 32,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 0,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "num_nextn_predict_layers": 1,
}
_SPARSE = _MLA | {"index_topk": 64, "index_n_heads": 16, "index_head_dim": 128, "q_lora_rank": 128}
_SPARSE |= {"num_hidden_layers": 3, "first_k_dense_replace": 1, "moe_intermediate_size": 256, "initializer_range": 0.04}
_YARN = {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 10000.0}
_YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "original_max_position_embeddings": 128}
FAMILIES = {
    "kimi": ("deepseek_v3", _MLA | {"first_k_dense_replace": 1, "moe_intermediate_size": 64, "rope_parameters": _YARN}),
    "deepseek": (
        "deepseek_v32",
        _SPARSE | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "rope_parameters": _YARN},
    ),
    "glm": (
        "glm_moe_dsa",
        _SPARSE
        | {"qk_nope_head_dim": 192, "v_head_dim": 256, "indexer_rope_interleave": True, "moe_router_dtype": "float32"}
        | {"index_topk_freq": 4, "index_skip_topk_offset": 2, "indexer_types": ["full", "full", "shared"]},
    ),
    "qwen": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    "biased": (
        "qwen2_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "head_dim": 32}
        | {"shared_expert_intermediate_size": 128, "rope_parameters": {"rope_type": "default", "rope_theta": 1e9}},
    ),
    "mla": ("deepseek_v3", _MLA),
    "mamba": (
        "granitemoehybrid",
        {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 64, "head_dim": 32}
        | {"mamba_n_heads": 2, "mamba_d_head": 64, "mamba_expand": 1, "mamba_d_state": 4, "mamba_chunk_size": 16},
    ),
    "moe": ("mixtral", _EXPERTS),
    "gpt_oss": ("gpt_oss", _EXPERTS | {"sliding_window": 32, "max_position_embeddings": 131072}),
    "granite": ("granitemoe", _EXPERTS | {"head_dim": 32, "attention_multiplier": 0.125}),
    "windowed_moe": ("mixtral", _EXPERTS | {"sliding_window": 24}),
    "hybrid": ("gemma2", {"sliding_window": 24, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 64}),
}


def tiny_config(family, **changes):
    model_type, extras = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type, **_SIZES | extras | changes)
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.dtype = torch.bfloat16
    return config


def save_tiny(folder, family="moe", dtype=torch.bfloat16, edit=None, device="cpu", **changes):
    """`edit` changes the dictionary of saved tensors in place."""
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, **changes), dtype=dtype)
    model.save_pretrained(folder)
    if edit:
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        edit(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def add_mtp_layer(tensors):
    """An `edit` for the MLA family. The drafter is the model's first layer alone, so it is often right."""
    layers = {name.split(".")[2] for name in tensors if name.startswith("model.layers.")}
    embedding, ones = tensors["model.embed_tokens.weight"], tensors["model.norm.weight"]
    mtp = {name.split(".", 3)[3]: value for name, value in tensors.items() if name.startswith("model.layers.0.")}
    mtp |= {f"{norm}.weight": ones for norm in ("enorm", "hnorm", "shared_head.norm")}
    mtp |= {"embed_tokens.weight": embedding, "shared_head.head.weight": tensors["lm_head.weight"]}
    mtp["eh_proj.weight"] = torch.eye(len(ones), 2 * len(ones), dtype=ones.dtype) * embedding.std()
    tensors |= {f"model.layers.{len(layers)}.{name}": value.clone() for name, value in mtp.items()}


def skew_keys(tensors):
    """An `edit` for the biased family. As in a trained model, the keys get a large mean where RoPE turns slowly."""
    for name in tensors:
        if name.endswith("k_proj.bias"):
            tensors[name].view(-1, 16)[:, -4:].normal_(std=20)


def random_tokens(seed, length):
    return torch.randint(3, VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def round_to_int4(weight, group_size):
    """The documented rule, written apart from the product's."""
    groups = weight.unflatten(-1, (-1, group_size)).float()
    size = groups.abs().amax(-1, keepdim=True)
    sign = torch.where((groups == -size).any(-1, keepdim=True), 1, -1)
    scale = (sign * size / 8).to(weight.dtype).float()
    return ((groups / scale).nan_to_num().round().clamp(-8, 7) * scale).flatten(-2)


def _in_fp8(x, scale):
    if scale is None:
        return x
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def _in_fp8_under_a_fit(keys, values, fit, is_reordered):
    """As docs/compression.md describes it. The keys come back to their own basis, so the queries need no change."""
    if fit.key_mean is None:  # MLA's scale is a power of two, which changes no code.
        return _in_fp8(keys, 1.0), _in_fp8(values, 1.0)
    mean, matrix = (part.to(keys.device, keys.dtype) for part in (fit.key_mean[:, None], fit.key_matrix))
    if is_reordered:  # vLLM has the even channels in the first half.
        place_in_vllm = torch.arange(keys.shape[-1]).view(2, -1).T.flatten()
        mean, matrix = mean[..., place_in_vllm], matrix[:, place_in_vllm]
    cached = _in_fp8((keys - mean) @ matrix, 1.0)
    return cached @ torch.linalg.inv(matrix.float()) + mean, _in_fp8(values, float(fit.scales[2]))


class Fp8Cache(transformers.DynamicCache):
    """`scales` are those of the keys and of the values, or else a fit's layers. A scale of None keeps 16 bits."""

    def __init__(self, scales, config=None, is_reordered=False):
        """Only a model with recurrent layers needs its `config` here."""
        super().__init__(config=config)
        self.scales, self.reads_fresh, self.is_reordered = scales, False, is_reordered

    def update(self, keys, values, layer, *args, **kwargs):
        if isinstance(self.scales, dict):
            rounded = _in_fp8_under_a_fit(keys, values, self.scales[layer], self.is_reordered)
        else:
            rounded = map(_in_fp8, (keys, values), self.scales)
        stored = super().update(*(x.to(keys.dtype) for x in rounded), layer, *args, **kwargs)
        return (keys, values) if self.reads_fresh else stored

    def update_indexer(self, keys, layer):
        """For one pass over the whole sequence. Each key has a scale of its own, which is a power of two."""
        scale = 2 ** torch.log2(keys.float().abs().amax(-1, keepdim=True) / 448).ceil()
        return ((keys / scale).to(torch.float8_e4m3fn).float() * scale).to(keys.dtype)

    def update_compressed_states(self, keys, layer, *args, **kwargs):
        """The same, as transformers 5.27 asks for it."""
        return self.update_indexer(keys, layer)


class Reference:
    def __init__(self, checkpoint, dtype, group_size=None, device="cpu"):
        # Not by AutoModel, since vLLM puts classes of its own in AutoConfig.
        (architecture,) = transformers.PreTrainedConfig.get_config_dict(checkpoint)[0]["architectures"]
        self.model = getattr(transformers, architecture).from_pretrained(
            checkpoint, dtype="auto", attn_implementation="eager", experts_implementation="eager"
        )
        self.model.to(device)
        is_transposed = self.model.config.model_type in ("gpt_oss", "llama4_text")
        num_layers = self.model.config.get_text_config().num_hidden_layers
        for name, weight in self.model.named_parameters():
            is_kept = num_layers >= 16 and f".layers.{num_layers - 1}." in name  # As docs/options.md says.
            if group_size and weight.ndim == 3 and "conv" not in name and not is_kept:
                weight.data = (
                    round_to_int4(weight.mT, group_size).mT if is_transposed else round_to_int4(weight, group_size)
                )
            weight.data = weight.data.to(dtype)

    @torch.no_grad()
    def logprobs(self, tokens, cache_scales=None, fresh=0):
        """Of each token after the first. The first `fresh` tokens see each other unrounded, as in MLA's prefill."""
        has_states = any("conv1d" in name for name, _ in self.model.named_parameters())
        config = self.model.config
        cache = cache_scales and Fp8Cache(cache_scales, config if has_states else None, "llama4" in config.model_type)
        logits = []
        # The cache's name depends on the version of transformers.
        name = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        for part in filter(None, (tokens[:fresh], tokens[fresh:])):
            if fresh:
                cache.reads_fresh = not logits
            logits.append(self.model(torch.tensor([part], device=self.model.device), **{name: cache}).logits[0])
        logits = torch.cat(logits)[:-1].cpu()
        return logits.float().log_softmax(-1).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
