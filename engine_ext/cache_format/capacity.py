"""How many requests a cache holds.

vLLM counts each request at its peak. With the 4-bit cache that is far too much: a step of prefill has all its tokens in
the recent cache, but only the request that is being admitted takes such steps.
"""

from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv
from vllm.v1.kv_cache_interface import KVCacheConfig

from attention_backends.int4.specs import is_recent_group


class RequestBlocks(NamedTuple):
    """Those of one request, in all cache groups together."""

    at_peak: int
    in_decode: int

    def requests_in(self, num_blocks: int) -> float:
        """With the part of a request that the last blocks hold."""
        if num_blocks < self.at_peak:
            return num_blocks / self.at_peak
        return 1 + (num_blocks - self.at_peak) / self.in_decode


def blocks_of_longest_request(config: VllmConfig, cache: KVCacheConfig) -> RequestBlocks:
    at_peak = 0
    in_decode = 0
    for group in cache.kv_cache_groups:
        if group.host_resident:
            continue
        num_blocks = group.max_allocated_blocks_per_request(config)
        at_peak += num_blocks
        if is_recent_group(group):  # A window need not begin where a block does.
            num_blocks = min(num_blocks, cdiv(group.sliding_window_reach, group.block_size) + 1)
        in_decode += num_blocks
    return RequestBlocks(at_peak, in_decode)


def tokens_held(config: VllmConfig, cache: KVCacheConfig) -> int:
    """In requests of the longest length."""
    requests = blocks_of_longest_request(config, cache).requests_in(cache.num_blocks)
    return round(requests * config.model_config.max_model_len)
