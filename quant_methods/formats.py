"""The formats of checkpoints and of caches. This imports neither torch nor vLLM."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from quant_methods.options import CHOICES

# vLLM's other FP8 row for sparse MLA: the latent, four float32 scales, and the rotary part in 16 bits.
DS_MLA_ROW_BYTES = 512 + 4 * 4 + 64 * 2

FP8_CACHES = ("fp8", "fp8_e4m3")  # vLLM's two names for a plain e4m3 cache.

# The values of --kv-cache-dtype that pools can exchange, each with the one name that snug has for it.
HANDOFF_FORMATS = {name: name for name in CHOICES["decode_cache"]} | {"fp8": "fp8_e4m3"}


class Source(NamedTuple):
    """`int4` may have FP8 layers beside its INT4 ones. snug converts nothing that is `other`."""

    kind: Literal["unquantized", "fp8", "int4", "other"]
    group_size: int | None = None


OTHER = Source("other")


def _group_source(group: Mapping[str, Any], default_format: str | None) -> Source:
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    number, strategy = (weights.get("type"), weights.get("num_bits")), weights.get("strategy")
    if not weights.get("symmetric", True):
        return OTHER
    if number == ("float", 8) and strategy in ("tensor", "channel", "block") and inputs and inputs.get("dynamic"):
        return Source("fp8")
    is_plain = (group.get("format") or default_format) == "pack-quantized" and weights.get("actorder") != "group"
    if number == ("int", 4) and weights.get("group_size") in CHOICES["group_size"] and is_plain and not inputs:
        return Source("int4", weights["group_size"])
    return OTHER


def source_of(config: Mapping[str, Any] | None) -> Source:
    if config is None:
        return Source("unquantized")
    if config.get("quant_method") == "fp8":  # vLLM cannot widen experts that have static activation scales.
        is_plain = config.get("activation_scheme") == "dynamic" and not {"store_dtype", "expert_dtype"} & config.keys()
        return Source("fp8") if is_plain else OTHER
    if config.get("quant_method") != "compressed-tensors" or config.get("transform_config"):
        return OTHER
    groups = (config.get("config_groups") or {}).values()
    sources = {_group_source(group, config.get("format")) for group in groups if group.get("weights")}
    if len(sources) > 1:
        sources.discard(Source("fp8"))
    return sources.pop() if len(sources) == 1 else OTHER
