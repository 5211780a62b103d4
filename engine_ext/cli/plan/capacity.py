"""How many tokens fit beside a model's weights, without and with snug."""

from typing import NamedTuple

from engine_ext.cli.plan.architectures import Model
from engine_ext.cli.plan.sizes import WeightSizes
from quant_methods.formats import DS_MLA_ROW_BYTES

_GUARD_BYTES_PER_TOKEN = 17


class Capacity(NamedTuple):
    """One column of the plan. The fields are also the keys of its JSON, and so are public."""

    model_bytes: int
    weight_bytes_per_gpu: int
    cache: str  # It is "16-bit", "fp8_e4m3" or "fp8_ds_mla".
    cache_bytes_per_token: int  # This is on each GPU.
    tokens: int
    requests: int


class Deployment(NamedTuple):
    num_ranks: int
    usable_bytes: int  # Each GPU has this much for the weights and the cache.
    request_tokens: int


def _cache_bytes_per_token(model: Model, cache: str, num_ranks: int) -> int:
    """What one rank caches for a token."""
    if cache == "fp8_ds_mla":
        return model.num_layers * DS_MLA_ROW_BYTES + model.indexer_bytes
    heads_per_rank = 1 if model.num_kv_heads is None else max(model.num_kv_heads // num_ranks, 1)
    bytes_per_value = 2 if cache == "16-bit" else 1
    return model.num_layers * heads_per_rank * model.cached_values * bytes_per_value + model.indexer_bytes


def _capacity(deployment: Deployment, weights: WeightSizes, cache: str, guard_bytes_per_token: int) -> Capacity:
    weight_bytes = weights.on_a_rank(deployment.num_ranks)
    cache_bytes_per_token = _cache_bytes_per_token(weights.model, cache, deployment.num_ranks)
    free_bytes = max(deployment.usable_bytes - weight_bytes, 0)
    tokens = free_bytes // (cache_bytes_per_token + guard_bytes_per_token)
    return Capacity(
        model_bytes=weights.in_all(),
        weight_bytes_per_gpu=weight_bytes,
        cache=cache,
        cache_bytes_per_token=cache_bytes_per_token,
        tokens=tokens,
        requests=tokens // deployment.request_tokens,
    )


def capacities(deployment: Deployment, weights: WeightSizes) -> dict[str, Capacity]:
    """It has "stock" and "snug", and for sparse MLA "snug_ds_mla". `weights` has the experts as snug rounds them."""
    stock_weights = weights._replace(group_size=None)
    # Stock vLLM takes FP8 by itself where a GQA checkpoint brings scales for it.
    has_cache_scales = bool(weights.quantization and weights.quantization.get("kv_cache_scheme"))
    stock_cache = "fp8_e4m3" if has_cache_scales and not weights.model.is_mla else "16-bit"
    result = {
        "stock": _capacity(deployment, stock_weights, stock_cache, guard_bytes_per_token=0),
        "snug": _capacity(deployment, weights, "fp8_e4m3", _GUARD_BYTES_PER_TOKEN),
    }
    if weights.model.is_sparse:
        result["snug_ds_mla"] = _capacity(deployment, weights, "fp8_ds_mla", _GUARD_BYTES_PER_TOKEN)
    return result
