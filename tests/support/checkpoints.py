"""Tiny random checkpoints, and transformers as the reference for any checkpoint."""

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
FAMILIES = {
    "moe": ("mixtral", _EXPERTS),
    "windowed_moe": ("mixtral", _EXPERTS | {"sliding_window": 24}),
    "hybrid": ("gemma2", {"sliding_window": 24, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 64}),
}


def tiny_config(family, **changes):
    model_type, extras = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type, **_SIZES | extras | changes)
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.dtype = torch.bfloat16
    return config


def save_tiny(folder, family="moe", dtype=torch.bfloat16, edit=None, **changes):
    """`edit` changes the dictionary of saved tensors in place."""
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(tiny_config(family, **changes), dtype=dtype).save_pretrained(folder)
    if edit:
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        edit(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def random_tokens(seed, length):
    return torch.randint(3, VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def round_to_int4(weight, group_size):
    """The documented rule, written apart from the product's."""
    groups = weight.unflatten(-1, (-1, group_size)).float()
    size = groups.abs().amax(-1, keepdim=True)
    sign = torch.where((groups == -size).any(-1, keepdim=True), 1, -1)
    scale = (sign * size / 8).to(weight.dtype).float()
    return ((groups / scale).nan_to_num().round().clamp(-8, 7) * scale).flatten(-2)


class Fp8Cache(transformers.DynamicCache):
    def __init__(self, scales):
        super().__init__()
        self.scales = scales

    def update(self, keys, values, *args, **kwargs):
        rounded = (
            ((x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)
            for x, scale in zip((keys, values), self.scales, strict=True)
        )
        return super().update(*rounded, *args, **kwargs)


class Reference:
    def __init__(self, checkpoint, dtype, group_size=None):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint, dtype="auto", attn_implementation="eager", experts_implementation="eager"
        )
        for weight in self.model.parameters():
            weight.data = (round_to_int4(weight.data, group_size) if group_size and weight.ndim == 3 else weight).to(
                dtype
            )

    @torch.no_grad()
    def logprobs(self, tokens, cache_scales=None):
        """Of each token after the first."""
        cache = Fp8Cache(cache_scales) if cache_scales else None
        logits = self.model(torch.tensor([tokens]), cache=cache).logits[0, :-1]
        return logits.float().log_softmax(-1).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
