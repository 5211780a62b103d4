"""Tiny random checkpoints with the tensor names and the formats of the published models.

Each has a BF16 twin with the values that it encodes, for transformers.
"""

import json
import re
import shutil
from typing import NamedTuple

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file, save_file

from rig.engines import chosen_logprobs, generate, greedy, score
from rig.models.checkpoints import random_tokens, save_tiny
from rig.models.kimi_wrapper import wrap
from rig.tolerances import assert_agrees

FP8 = torch.float8_e4m3fn
_LINEAR = re.compile(r".*(_proj|_proj_with_mqa|\.w[123]|\.wq_b|\.wk)\.weight")
_SCALED = (0.004, 0.002)  # So small that the largest keys and values saturate.


def _fp8(weight, block, suffix):
    rows, columns = (size or whole for size, whole in zip(block, weight.shape, strict=True))
    largest = torch.nn.functional.max_pool2d(weight.float().abs()[None], (rows, columns), ceil_mode=True)[0]
    scale = largest / 448 * (1 + torch.rand_like(largest))  # Unlike each other, so that a mix-up shows.
    wide = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / wide).to(FP8)
    return {"weight": codes, suffix: scale if any(block) else scale.reshape(())}, codes.float() * wide


def _int4(weight):
    groups = weight.unflatten(1, (-1, 32))
    scale = groups.abs().amax(-1, keepdim=True) / 7.5
    codes = (groups / scale).round().clamp(-8, 7)
    packed = pack_to_int32(codes.flatten(1).to(torch.int8), 4)
    stored = {"weight_packed": packed, "weight_scale": scale[..., 0], "weight_shape": torch.tensor(weight.shape)}
    return stored, (codes * scale).flatten(1)


def _compressed(kind, weights, inputs=None, ignore=()):
    group = {"targets": ["Linear"], "weights": weights | {"symmetric": True}, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "format": kind}
    return config | {"config_groups": {"group_0": group}, "ignore": ["lm_head", r"re:.*\.gate$", *ignore]}


_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
_E4M3 = {"type": "float", "num_bits": 8}
# Each format's configuration, the weights that it covers, and how it stores one.
FORMATS = {
    "fp8_blocks": (_BLOCKS, r"(?!.*weights_proj)", lambda weight: _fp8(weight, (128, 128), "weight_scale_inv")),
    "fp8_tensors": (
        {"quant_method": "fp8", "activation_scheme": "dynamic"},
        "",
        lambda weight: _fp8(weight, (0, 0), "weight_scale"),
    ),
    "compressed_fp8": (
        _compressed("float-quantized", _E4M3 | {"strategy": "channel"}, _E4M3 | {"strategy": "token", "dynamic": True}),
        "",
        lambda weight: _fp8(weight, (1, 0), "weight_scale"),
    ),
    "compressed_int4": (
        _compressed(
            "pack-quantized",
            {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32},
            ignore=["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
        ),
        r".*\.experts\.",
        _int4,
    ),
}


class Published(NamedTuple):
    path: str
    twin: str
    group_size: int | None  # With which the twin's experts are yet to be rounded.
    cache_scales: tuple[float, float]


def assert_two_turns_agree(llm, model, group_size):
    """The first prompt takes two chunks and passes the indexer's top-k. The second hits the prefix cache.

    A tie that falls otherwise moves a logprob by about 1, so in a short answer a few of them would decide the mean.
    """
    first, logprobs = score(llm, random_tokens(0, 200), 20)
    second = generate(llm, prompt := [*first, *random_tokens(1, 10)], greedy(120))
    assert second.num_cached_tokens >= max(192 - 192 % llm.llm_engine.vllm_config.cache_config.block_size, 128)
    answer = second.outputs[0]
    dtype = llm.llm_engine.model_config.dtype
    assert_agrees(model.twin, first, logprobs, group_size, model.cache_scales, dtype)
    later = chosen_logprobs(answer.token_ids, answer.logprobs)
    assert_agrees(model.twin, [*prompt, *answer.token_ids], later, group_size, model.cache_scales, dtype)
    return first, logprobs


def save_published(folder, family, quantization=None, scaled=False, scales=_SCALED, **changes):
    twin, path = folder / "twin", folder / "published"
    save_tiny(twin, family, **changes)
    shutil.copytree(twin, path)
    config, values = json.loads((twin / "config.json").read_bytes()), load_file(twin / "model.safetensors")
    values, tensors = {name: value.clone() for name, value in values.items()}, {}
    described, covered, store = FORMATS.get(quantization, (None, "$", None))
    for name, value in values.items():
        if name.endswith("e_score_correction_bias"):
            value.normal_(std=0.1)
        if _LINEAR.fullmatch(name) and re.match(covered, name):
            stored, exact = store(value)
            tensors |= {name.removesuffix("weight") + part: tensor.contiguous() for part, tensor in stored.items()}
            value.copy_(exact)
        else:
            tensors[name] = value
    is_mla, scales = "kv_lora_rank" in config, scales if scaled else (1.0, 1.0)
    for layer in range(config["num_hidden_layers"] if scaled else 0):
        for part, scale in zip("kv", scales, strict=True):
            name = f"{part}_scale" if is_mla else f"{part}_proj.{part}_scale"
            tensors[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor(scales[0] if is_mla else scale)
    if described:
        routers = [name.removesuffix(".weight") for name in values if name.endswith(".gate.weight")]
        listed = {"modules_to_not_convert": routers} if described["quant_method"] == "fp8" else {}
        config["quantization_config"] = described | listed
    if family == "kimi":
        config, tensors = wrap(path, config, tensors)
    (path / "config.json").write_text(json.dumps(config))
    for place, saved in ((twin, values), (path, tensors)):
        save_file(saved, place / "model.safetensors", {"format": "pt"})
    group_size = None if quantization == "compressed_int4" else 32
    return Published(str(path), str(twin), group_size, (1.0, 1.0) if is_mla else scales)


MODELS = {
    "Kimi K2.5": {"family": "kimi", "quantization": "compressed_int4"},
    "GLM-5.2": {"family": "glm", "quantization": "fp8_blocks"},
    "DeepSeek-V3.2": {"family": "deepseek", "quantization": "fp8_blocks"},
    "Qwen3-MoE": {"family": "qwen", "quantization": "fp8_blocks", "moe_intermediate_size": 384, "head_dim": 128},
    "Mixtral": {"family": "moe"},
}
