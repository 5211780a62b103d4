"""transformers with a 4-bit cache as docs/int4-cache.md describes it, written apart from the product's kernels."""

import math

import torch
from transformers import AttentionInterface

from rig.models.checkpoints import Reference
from rig.tolerances import distance

FIRST = 4
RECENT = 64


def _hadamard(size):
    signs = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return torch.tensor(signs) / math.sqrt(size)


def _in_4_bits(vectors):
    peak = vectors.gather(-1, vectors.abs().argmax(-1, keepdim=True))
    grids = torch.stack([(vectors / peak * -(7.25 + step / 2)).round().clamp(-8, 7) for step in range(8)])
    best = torch.cosine_similarity(grids, vectors, -1).abs().argmax(0)
    codes = grids.gather(0, best[None, ..., None].expand(1, *vectors.shape))[0]
    return codes * (vectors.square().sum(-1, keepdim=True) / (codes * vectors).sum(-1, keepdim=True))


def _rotated_in_4_bits(vectors):
    rotation = _hadamard(vectors.shape[-1]).to(vectors)
    return _in_4_bits(vectors @ rotation) @ rotation


def _rounded_gqa(fit, keys, values):
    """The keys come back to their own basis, so the queries need no change."""
    mean, matrix = fit.key_mean[:, None].to(keys), fit.key_matrix.to(keys)
    return _in_4_bits((keys - mean) @ matrix) @ torch.linalg.inv(matrix) + mean, _rotated_in_4_bits(values)


def _rounded_mla(module, keys):
    expanded = module.kv_b_proj(_rotated_in_4_bits(module.latents))
    plain, values = expanded.view(1, keys.shape[2], keys.shape[1], -1).transpose(1, 2).tensor_split([128], -1)
    rope = keys[..., 128:]
    scale = rope.abs().amax(-1, keepdim=True) / 448
    return torch.cat([plain, (rope / scale).to(torch.float8_e4m3fn).float() * scale], -1), values


def _attend(module, query, keys, values, mask, scaling, **others):
    is_mla = hasattr(module, "kv_b_proj")
    rounded = _rounded_mla(module, keys) if is_mla else _rounded_gqa(module.fit, keys, values)
    group = query.shape[1] // keys.shape[1]
    keys, values, rounded_keys, rounded_values = (x.repeat_interleave(group, 1) for x in (keys, values, *rounded))
    positions = torch.arange(keys.shape[2], device=keys.device)
    age = positions[:, None] - positions
    is_rounded = (age >= RECENT) & (positions >= FIRST)
    scores = torch.where(is_rounded, query @ rounded_keys.mT, query @ keys.mT) * scaling
    weights = scores.masked_fill(age < 0, -math.inf).softmax(-1)
    return ((weights * is_rounded) @ rounded_values + (weights * ~is_rounded) @ values).transpose(1, 2), None


AttentionInterface.register("4 bits", _attend)


def logprobs_in_4_bits(checkpoint, tokens, fit, device):
    """In float32. `fit` has the engine's layers of it, or is None for MLA."""
    reference = Reference(checkpoint, torch.float32, device=device)
    reference.model.config._attn_implementation = "4 bits"
    for index, layer in enumerate(reference.model.model.layers):
        attention = layer.self_attn
        if fit is None:
            attention.kv_a_layernorm.register_forward_hook(lambda _, __, out, a=attention: setattr(a, "latents", out))
        else:
            attention.fit = fit[index]
    return reference.logprobs(tokens)


def assert_rounds_as_documented(checkpoint, tokens, logprobs, fit, dtype=torch.float32, device="cpu"):
    """The engine is nearer to the format than that is to an exact cache. The logprobs may be the last.

    In FP16, more keys move far enough to take other codes. In BF16 so many do that the comparison says nothing.
    """
    rounded = logprobs_in_4_bits(checkpoint, tokens, fit, device)[-len(logprobs) :]
    exact = Reference(checkpoint, torch.float32, device=device).logprobs(tokens)[-len(logprobs) :]
    print(f"{distance(logprobs, rounded):.4f} from the format, which is {distance(rounded, exact):.4f} from exact")
    assert distance(logprobs, rounded) < {torch.float32: 1 / 3, torch.float16: 2 / 3}[dtype] * distance(rounded, exact)
