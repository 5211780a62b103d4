"""What two pools must agree on, and how a difference is named."""

import hashlib
from collections.abc import Mapping
from importlib.metadata import version
from typing import Annotated, Any

import msgspec
from vllm.config import VllmConfig

from engine_ext.calibration import digest_of, source_fingerprint
from engine_ext.handoff.layers import Layer

PROTOCOL = 1  # Of the digests and the transfer parameters.

Text = Annotated[str, msgspec.Meta(max_length=256)]


class Terms(msgspec.Struct, frozen=True):
    version: Text
    name: Text  # For messages only: two paths may hold one model.
    model: Text
    cache: Text
    block_size: Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
    calibration: Text = ""
    layers: Text = ""
    scales: Text = ""


def hashed(value: Any) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(value, order="sorted")).hexdigest()[:32]


def _identity(config: VllmConfig) -> str:
    """Weights that do not come from safetensors files go by their name, as in vLLM's own handshake."""
    model = config.model_config
    weights = source_fingerprint(config) or (model.model_weights or model.model, model.revision)
    return hashed([weights, str(model.dtype), getattr(model.hf_text_config, "rope_parameters", None)])


def terms_of(config: VllmConfig, cache_format: str) -> Terms:
    """Without the layers, of which a rank may know only some."""
    model = config.model_config
    release = f"{PROTOCOL} on vLLM {version('vllm')}"
    name, block_size = model.model[-256:], config.cache_config.block_size
    return Terms(release, name, _identity(config), cache_format, block_size, digest_of(config))


def with_layers(terms: Terms, layers: Mapping[str, Layer], groups: Mapping[str, int]) -> Terms:
    shapes = {name: (groups[name], layer.size) for name, layer in layers.items()}
    scales = {name: layer.row[1:] for name, layer in layers.items()} if terms.cache == "fp8_e4m3" else {}
    return msgspec.structs.replace(terms, layers=hashed(shapes), scales=hashed(scales))


def difference(theirs: Terms, ours: Terms, same_model: bool) -> str | None:
    """From a decode pool's side, with the fix."""
    differences = {
        "version": f"speaks protocol {theirs.version!r}, and this pool {ours.version!r}; install the same releases",
        "model": (
            f"serves another model, {theirs.name!r} (fingerprint {theirs.model[:8]!r}), than this pool's {ours.name!r} "
            f"({ours.model[:8]!r}); give both the same weights, --dtype and RoPE settings"
        ),
        "cache": (
            f"sends {theirs.cache!r} pages, and this pool's cache is {ours.cache!r}; "
            f'set the snug option "decode_cache" there to "{ours.cache}"'
        ),
        "block_size": f"has pages of {theirs.block_size} tokens, and this pool {ours.block_size}; use one --block-size",
        "calibration": (
            f"has another calibration ({theirs.calibration[:8] or 'none'!r}) than this pool "
            f'({ours.calibration[:8] or "none"!r}); give both the same file as the snug option "calibration"'
        ),
        "layers": "caches other layers than this pool; give both the same --speculative-config",
        "scales": "has other cache scales than this pool; give both checkpoints with the same k_scale and v_scale",
    }
    for field, text in differences.items():
        if getattr(theirs, field) != getattr(ours, field) and (same_model or field != "model"):
            return f"The prefill pool {text}."
    return None
