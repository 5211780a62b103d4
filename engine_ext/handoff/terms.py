"""The terms on which two pools must agree, and the sentence that names each difference."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Annotated

import msgspec
from vllm.config import VllmConfig

from attention_backends.calibrated import applied_calibration
from engine_ext.handoff.layers import TransferLayer
from engine_ext.handoff.secret import SECRET_VARIABLE
from engine_ext.loading.calibration import digest_of
from engine_ext.loading.identity import hashed, name_of_weights, settings_of, source_of_weights
from quant_methods.offline.checkpoint.identity import Identity

PROTOCOL = 4  # Raise this with any change to the checksums or to the transfer parameters.

FITTED = "fitted"  # Two fits need not be the same, because a decode pool can move blocks from one into the other.

_MAX_TEXT_LENGTH = 256
Text = Annotated[str, msgspec.Meta(max_length=_MAX_TEXT_LENGTH)]


class Terms(msgspec.Struct, frozen=True):
    """A prefill pool sends its own with every handoff, so these names are keys in `kv_transfer_params`."""

    version: Text  # Of the protocol and of vLLM.
    name: Text  # Of the model, for messages only: two paths may hold one model.
    model: Text  # The fingerprint of the weights.
    cache: Text  # The format in which the blocks travel.
    block_size: Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
    calibration: Text = ""  # A file's digest, or `FITTED`.
    layers: Text = ""  # A hash of each layer's cache group and row size.
    states: Text = ""  # A hash of the shapes of the recurrent layers' states on a rank.
    scales: Text = ""  # A hash of each layer's cache scales and latent factor.
    weights_digest: Text = ""
    settings: Text = ""  # A hash of config.json and the dtype.
    secret: Text = ""  # Its name, or empty without one.

    @property
    def weights(self) -> Identity:
        return Identity(self.model, self.weights_digest)


def terms_of(config: VllmConfig, cache_format: str, block_size: int) -> Terms:
    """Without `layers` and `scales`, since a rank may know only some layers. Its scheduler calls `with_layers`."""
    weights = source_of_weights(config)
    if weights is None:
        weights = Identity(hashed(name_of_weights(config)))
    return Terms(
        version=f"{PROTOCOL} on vLLM {version('vllm')}",
        name=config.model_config.model[-_MAX_TEXT_LENGTH:],
        model=weights.fingerprint,
        cache=cache_format,
        block_size=block_size,
        calibration=digest_of(config) or (FITTED if applied_calibration(config) else ""),
        weights_digest=weights.digest,
        settings=settings_of(config),
    )


def with_layers(terms: Terms, layers: Mapping[str, TransferLayer], group_ids: Mapping[str, int]) -> Terms:
    """Completes the terms, given the layers of all pipeline stages."""
    shapes = {}
    scales = {}
    latent_factors = {}
    for name, layer in layers.items():
        shapes[name] = (group_ids[name], layer.row_size)
        latent_factors[name] = layer.latent_factor
        # Blocks in any other format do not depend on the layer's scales, and a fit brings its own.
        if terms.cache == "fp8_e4m3" and terms.calibration != FITTED:
            scales[name] = (layer.parts.first_scale, layer.parts.second_scale)
    states = hashed(sorted({layer.state_form for layer in layers.values()}))
    return msgspec.structs.replace(terms, layers=hashed(shapes), states=states, scales=hashed([scales, latent_factors]))


def version_difference(theirs: str, ours: str) -> str | None:
    """What a decode pool says if the prefill pool has another version. Then no other term can be compared."""
    if theirs == ours:
        return None
    return f"The prefill pool speaks protocol {theirs!r}, and this pool {ours!r}; install the same releases."


def secret_difference(theirs: Terms, ours: Terms) -> str | None:
    """With another secret, nothing else that the prefill pool says can be believed."""
    if theirs.secret == ours.secret:
        return None
    return f"The prefill pool does not have this pool's secret; give both the same {SECRET_VARIABLE}."


def terms_difference(theirs: Terms, ours: Terms, require_same_model: bool) -> str | None:
    """What a decode pool says of the first of the other terms that differs, with the fix."""
    if require_same_model and not theirs.weights.matches(ours.weights):
        return (
            f"The prefill pool serves another model, {theirs.name!r} (weights {str(theirs.weights)!r}), "
            f"than this pool's {ours.name!r} ({str(ours.weights)!r}); give both the same weights."
        )
    if require_same_model and theirs.settings != ours.settings:
        return (
            f"The prefill pool serves another model, {theirs.name!r}, with the weights of this pool's but not its "
            "settings; give both the same config.json, --hf-overrides and --dtype."
        )
    if theirs.cache != ours.cache:
        return (
            f"The prefill pool sends {theirs.cache!r} blocks, and this pool's cache is {ours.cache!r}; "
            f'set the snug option "decode_cache" there to "{ours.cache}".'
        )
    if theirs.states != ours.states:
        return (
            "The prefill pool keeps its recurrent states in another form than this pool; give both the same "
            "--tensor-parallel-size, --speculative-config, --mamba-cache-dtype and --mamba-ssm-cache-dtype."
        )
    if theirs.block_size != ours.block_size:
        return (
            f"The prefill pool has blocks of {theirs.block_size} tokens, and this pool {ours.block_size}; "
            "use one --block-size."
        )
    if theirs.calibration != ours.calibration:
        their_calibration = theirs.calibration[:8] or "none"
        our_calibration = ours.calibration[:8] or "none"
        return (
            f"The prefill pool has another calibration ({their_calibration!r}) than this pool ({our_calibration!r}); "
            'give both the same file as the snug option "calibration".'
        )
    if theirs.layers != ours.layers:
        return "The prefill pool caches other layers than this pool; give both the same --speculative-config."
    if theirs.scales != ours.scales:
        return (
            "The prefill pool has other cache scales than this pool; "
            'give both checkpoints with the same k_scale and v_scale, and the same snug option "calibration".'
        )
    return None
