"""How many tokens fit beside a model's weights."""

from typing import NamedTuple

from vllm.model_executor.layers.attention import Attention, MLAAttention

from engine_ext.cli.plan.cache import CacheLayout
from engine_ext.cli.plan.stages import Stage
from engine_ext.cli.plan.weights import held_bytes

_CACHE_NAMES = {"auto": "16-bit", "bfloat16": "16-bit", "float16": "16-bit", "fp8": "fp8_e4m3"}


class Capacity(NamedTuple):
    """One column of the plan. The fields are also the keys of its JSON, and so are public."""

    model_bytes: int
    weight_bytes_per_gpu: int  # On the pipeline stage that has the most.
    cache: str  # Such as "16-bit", "fp8_e4m3" or "fp8_ds_mla".
    cache_bytes_per_token: int  # On each GPU, as a request's bytes over its tokens.
    tokens: int  # In requests of the planned length, over all data-parallel replicas.
    requests: int
    longest_request: int


def capacity_of(stages: list[Stage], model_bytes: int, usable_bytes: int, request_tokens: int) -> Capacity:
    """`usable_bytes` is what each GPU has for the weights and the cache."""
    config = stages[0].vllm_config
    layout = CacheLayout(stages)
    if layout.is_empty:
        raise ValueError("This model has no KV cache, so there is nothing to plan")
    weight_bytes = [held_bytes(stage.model) for stage in stages]

    blocks_by_stage = []
    for weights, block_bytes in zip(weight_bytes, layout.block_bytes, strict=True):
        free_bytes = max(usable_bytes - weights, 0)
        num_blocks = free_bytes // (block_bytes + layout.guard_bytes_per_block())
        if config.cache_config.kv_cache_memory_bytes:  # The guard's records are outside that.
            num_blocks = min(num_blocks, config.cache_config.kv_cache_memory_bytes // block_bytes)
        blocks_by_stage.append(num_blocks)
    num_blocks = min(blocks_by_stage)

    request_blocks = layout.blocks_of_a_request(request_tokens)
    num_replicas = config.parallel_config.data_parallel_size
    return Capacity(
        model_bytes=model_bytes,
        weight_bytes_per_gpu=max(weight_bytes),
        cache=_cache_name(stages[0]),
        cache_bytes_per_token=round(max(layout.block_bytes) * request_blocks.in_decode / request_tokens),
        tokens=num_replicas * round(request_blocks.requests_in(num_blocks) * request_tokens),
        requests=num_replicas * int(request_blocks.requests_in(max(num_blocks - 1, 0))),
        longest_request=layout.longest_request(num_blocks),
    )


def _cache_name(stage: Stage) -> str:
    """A layer may have turned the engine's format into one of its backend's."""
    layers = [layer for layer in stage.model.modules() if isinstance(layer, Attention | MLAAttention)]
    name = layers[0].kv_cache_dtype if layers else stage.vllm_config.cache_config.cache_dtype
    return _CACHE_NAMES.get(name, name)
