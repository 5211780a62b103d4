"""What two pools must agree on, and how a difference is named."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Annotated

import msgspec
from vllm.config import VllmConfig

from engine_ext.handoff.layers import Layer
from engine_ext.hashing.identity import hashed, name_of_weights, settings_of, source_of_weights
from engine_ext.loading.calibration import digest_of
from quant_methods.offline.checkpoint.identity import Identity

PROTOCOL = 2  # Of the checksums and the transfer parameters.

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
    weights_digest: Text = ""
    settings: Text = ""

    @property
    def weights(self) -> Identity:
        return Identity(self.model, self.weights_digest)


def terms_of(config: VllmConfig, cache_format: str) -> Terms:
    """Without the layers, of which a rank may know only some."""
    weights = source_of_weights(config) or Identity(hashed(name_of_weights(config)))
    return Terms(
        version=f"{PROTOCOL} on vLLM {version('vllm')}",
        name=config.model_config.model[-256:],
        model=weights.fingerprint,
        cache=cache_format,
        block_size=config.cache_config.block_size,
        calibration=digest_of(config),
        weights_digest=weights.digest,
        settings=settings_of(config),
    )


def with_layers(terms: Terms, layers: Mapping[str, Layer], groups: Mapping[str, int]) -> Terms:
    shapes = {name: (groups[name], layer.size) for name, layer in layers.items()}
    scales = {name: layer.row[1:] for name, layer in layers.items()} if terms.cache == "fp8_e4m3" else {}
    factors = {name: layer.latent_factor for name, layer in layers.items()}
    return msgspec.structs.replace(terms, layers=hashed(shapes), scales=hashed([scales, factors]))


def difference(theirs: Terms, ours: Terms, same_model: bool) -> str | None:
    """From a decode pool's side, with the fix."""
    differences = {
        "version": f"speaks protocol {theirs.version!r}, and this pool {ours.version!r}; install the same releases",
        "weights": (
            f"serves another model, {theirs.name!r} (weights {str(theirs.weights)!r}), than this pool's {ours.name!r} "
            f"({str(ours.weights)!r}); give both the same weights"
        ),
        "settings": (
            f"serves another model, {theirs.name!r}, with the weights of this pool's but not its settings; "
            "give both the same config.json, --hf-overrides and --dtype"
        ),
        "cache": (
            f"sends {theirs.cache!r} blocks, and this pool's cache is {ours.cache!r}; "
            f'set the snug option "decode_cache" there to "{ours.cache}"'
        ),
        "block_size": f"has blocks of {theirs.block_size} tokens, and this pool {ours.block_size}; use one --block-size",
        "calibration": (
            f"has another calibration ({theirs.calibration[:8] or 'none'!r}) than this pool "
            f'({ours.calibration[:8] or "none"!r}); give both the same file as the snug option "calibration"'
        ),
        "layers": "caches other layers than this pool; give both the same --speculative-config",
        "scales": "has other cache scales than this pool; give both checkpoints with the same k_scale and v_scale",
    }
    agreed = set() if same_model else {"weights", "settings"}
    if theirs.weights.matches(ours.weights):
        agreed.add("weights")
    for field, text in differences.items():
        if field not in agreed and getattr(theirs, field) != getattr(ours, field):
            return f"The prefill pool {text}."
    return None
