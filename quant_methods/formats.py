"""The formats of checkpoints and of caches. This module imports neither torch nor vLLM."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from quant_methods.options import CHOICES

# A row of vLLM's fp8_ds_mla cache for sparse MLA: the FP8 latent, four float32 scales, and the rotary part in 16 bits.
DS_MLA_ROW_BYTES = 512 + 4 * 4 + 64 * 2

GPT_OSS_METHOD = "gpt_oss_mxfp4"  # vLLM's name for the quantization method of gpt-oss's published checkpoints.

FP8_CACHES = ("fp8", "fp8_e4m3")  # vLLM's two names for a plain e4m3 cache.
INT4_CACHE = "snug_int4"
FITTED_CACHES = (*FP8_CACHES, INT4_CACHE)  # Those to which a fit or a calibration applies.

# The values of --kv-cache-dtype that pools can exchange, each with the one name that snug has for it.
HANDOFF_FORMATS = {name: name for name in CHOICES["decode_cache"]} | {"fp8": "fp8_e4m3"}

# An "int4" checkpoint may have FP8 layers beside its INT4 ones. snug converts nothing in an "other" one.
SourceKind = Literal["unquantized", "fp8", "int4", "other"]


class Source(NamedTuple):
    """The format of a checkpoint's weights, as far as it matters to snug."""

    kind: SourceKind
    group_size: int | None = None  # Only "int4" has one.


_FP8 = Source("fp8")
_OTHER = Source("other")


def int4_cache_refusal(feature: str) -> str:
    return f"The 4-bit cache does not support {feature}; use another --kv-cache-dtype than {INT4_CACHE}."


def source_of(config: Mapping[str, Any] | None) -> Source:
    """`config` is the `quantization_config` of a checkpoint's config.json, in which any key may be absent."""
    if config is None:
        return Source("unquantized")
    if config.get("quant_method") == "fp8":
        return _fp8_source(config)
    if config.get("quant_method") == "compressed-tensors":
        return _compressed_tensors_source(config)
    return _OTHER


def _fp8_source(config: Mapping[str, Any]) -> Source:
    if config.get("activation_scheme") != "dynamic":  # vLLM cannot widen experts that have static activation scales.
        return _OTHER
    if "store_dtype" in config or "expert_dtype" in config:  # These say that some weights are in another format.
        return _OTHER
    return _FP8


def _compressed_tensors_source(config: Mapping[str, Any]) -> Source:
    """Such a config has a scheme for each set of layers. Apart from those in FP8, they must all have one format."""
    if config.get("transform_config"):
        return _OTHER
    schemes = (config.get("config_groups") or {}).values()
    sources = {_scheme_source(scheme, config.get("format")) for scheme in schemes if scheme.get("weights")}
    if len(sources) > 1:
        sources.discard(_FP8)
    return sources.pop() if len(sources) == 1 else _OTHER


def _scheme_source(scheme: Mapping[str, Any], default_format: str | None) -> Source:
    weights = scheme["weights"]
    activations = scheme.get("input_activations")
    if not weights.get("symmetric", True):
        return _OTHER

    if weights.get("type") == "float" and weights.get("num_bits") == 8:
        has_known_scales = weights.get("strategy") in ("tensor", "channel", "block")
        if has_known_scales and activations and activations.get("dynamic"):
            return _FP8

    if weights.get("type") == "int" and weights.get("num_bits") == 4:
        is_packed = (scheme.get("format") or default_format) == "pack-quantized"
        has_plain_groups = weights.get("group_size") in CHOICES["group_size"] and weights.get("actorder") != "group"
        if is_packed and has_plain_groups and not activations:
            return Source("int4", weights["group_size"])

    return _OTHER
