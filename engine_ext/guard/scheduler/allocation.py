"""Mixins for vLLM's `BlockPool` and cache managers, through which the ledger hears of each grant, hit and release."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import BlockHash, BlockHashWithGroupId, KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    MambaManager,
    SingleTypeKVCacheManager,
    SlidingWindowManager,
)
from vllm.v1.request import Request

from attention_backends.guard.geometry import Geometry
from engine_ext.extend.subclasses import extend_instance
from engine_ext.guard.scheduler.holding import Holding
from engine_ext.guard.scheduler.ledger import Ledger
from engine_ext.guard.scheduler.races import Races


def watch(
    cache_manager: KVCacheManager, ledger: Ledger, requests: Mapping[str, Request], races: Races | None = None
) -> list["TaggingManager"]:
    """Extends the block pool, and the manager of each of the ledger's groups. Returns those managers."""
    block_pool = cache_manager.block_pool
    extend_instance(block_pool, TaggingBlockPool)
    block_pool.ledger = ledger
    block_pool.published_groups = {}

    managers = []
    for group, geometry in ledger.groups.items():
        manager = cache_manager.coordinator.single_type_managers[group]
        extend_instance(manager, TaggingManager)
        manager.ledger = ledger
        manager.geometry = geometry
        manager.requests = requests
        manager.races = races
        managers.append(manager)
        if not geometry.is_recurrent:  # Mamba moves hashes from block to block, so its states get the owner rule alone.
            block_pool.published_groups[group] = manager.req_to_blocks
    return managers


class TaggingBlockPool(BlockPool):
    ledger: Ledger
    # The groups whose hashes the ledger follows, each with its requests' blocks.
    published_groups: dict[int, Mapping[str, Sequence[KVCacheBlock]]]

    def own_hash(self, request: Request, num_tokens: int) -> BlockHash:
        """Of the request's first tokens. It comes from the request, and not from the block that is to be checked."""
        return request.block_hashes[num_tokens // self.hash_block_size - 1]

    def get_new_blocks(self, num_blocks: int) -> list[KVCacheBlock]:
        blocks = super().get_new_blocks(num_blocks)
        self.ledger.grant(blocks)
        return blocks

    def free_blocks(self, ordered_blocks: Iterable[KVCacheBlock], evict_first: bool = False) -> None:
        """After a block has been freed early, its last holder must not take its count below zero."""
        super().free_blocks((block for block in ordered_blocks if block.ref_cnt > 0), evict_first)

    def cache_full_blocks(
        self,
        request: Request,
        blocks: list[KVCacheBlock],
        num_cached_blocks: int,
        num_full_blocks: int,
        block_size: int,
        kv_cache_group_id: int,
        block_mask: list[bool] | None = None,
        **kwargs: Any,
    ) -> None:
        if kv_cache_group_id in self.published_groups:
            holding = self.ledger.sync_holding(request.request_id, kv_cache_group_id, blocks)
            for block_index in range(num_cached_blocks, num_full_blocks):
                block_hash = self.own_hash(request, (block_index + 1) * block_size)
                may_cache = self.ledger.fill(holding, block_index, block_hash)
                if not may_cache:  # Otherwise vLLM would stop on an assertion before the verdict could come.
                    block_mask = list(block_mask or [True] * (num_full_blocks - num_cached_blocks))
                    block_mask[block_index - num_cached_blocks] = False
        super().cache_full_blocks(
            request, blocks, num_cached_blocks, num_full_blocks, block_size, kv_cache_group_id, block_mask, **kwargs
        )

    def cache_partial_block(
        self,
        request: Request,
        block: KVCacheBlock,
        num_tokens: int,
        kv_cache_group_id: int,
        block_size: int,
        **kwargs: Any,
    ) -> BlockHashWithGroupId | None:
        if kv_cache_group_id in self.published_groups:
            blocks = self.published_groups[kv_cache_group_id][request.request_id]
            holding = self.ledger.sync_holding(request.request_id, kv_cache_group_id, blocks)
            block_index = (num_tokens - 1) // block_size
            self.ledger.publish_part(holding, block_index, self.own_hash(request, num_tokens))
        return super().cache_partial_block(request, block, num_tokens, kv_cache_group_id, block_size, **kwargs)

    def reset_prefix_cache(self) -> bool:
        is_reset = super().reset_prefix_cache()
        if is_reset and self.ledger.seals:
            self.ledger.seals.mark_none_full()
        return is_reset


class TaggingManager(SingleTypeKVCacheManager):
    """For one cache group."""

    ledger: Ledger
    geometry: Geometry
    requests: Mapping[str, Request]
    races: Races | None

    def _sync_holding(self, request_id: str) -> Holding:
        return self.ledger.sync_holding(request_id, self.kv_cache_group_id, self.req_to_blocks.get(request_id, ()))

    def note_scheduled(self, request_ids: Iterable[str], admitted: bool) -> None:
        """For the scheduled requests that have new blocks: adds their expectations to the step's `Update`, and makes
        their full blocks due. The workers give an admitted request a fresh row, so all its tags are sent.
        """
        ledger = self.ledger
        # With a prefix cache, `cache_full_blocks` tells the ledger that a block is full. Without one, nobody does.
        must_find_full_blocks = ledger.seals and not self.enable_caching and not self.geometry.is_recurrent
        for request_id in request_ids:
            holding = ledger.sync_holding(request_id, self.kv_cache_group_id, self.req_to_blocks[request_id])
            first_index = 0 if admitted else holding.num_sent
            expectation = (request_id, holding.group, first_index, holding.expected_tags(first_index))
            ledger.update.expectations.append(expectation)
            holding.num_sent = len(holding.tags)
            if admitted and ledger.seals:  # Not at the hit itself, which a connector's load may follow.
                ledger.seals.make_due(holding.block_ids[holding.num_released : holding.num_inherited])
            if must_find_full_blocks:
                self._fill_without_hashes(holding)

    def _fill_without_hashes(self, holding: Holding) -> None:
        request = self.requests[holding.request_id]
        num_accepted = min(request.num_computed_tokens, request.num_tokens)
        for block_index in range(holding.num_full, num_accepted // self.block_size):
            self.ledger.fill(holding, block_index, block_hash=b"")

    def add_local_computed_blocks(
        self,
        request_id: str,
        new_computed_blocks: Sequence[KVCacheBlock],
        num_local_computed_tokens: int,
        num_external_computed_tokens: int,
    ) -> None:
        """A prefix hit."""
        super().add_local_computed_blocks(
            request_id, new_computed_blocks, num_local_computed_tokens, num_external_computed_tokens
        )
        request = self.requests[request_id]
        holding = self._sync_holding(request_id)
        hash_step = self.block_pool.hash_block_size

        def own_hashes(block_index: int) -> list[BlockHash]:
            # Another group may cut a hit short inside a block, which was then found under a longer hash.
            longest = min((block_index + 1) * self.block_size, len(request.block_hashes) * hash_step)
            shortest = min(longest, num_local_computed_tokens)
            return [self.block_pool.own_hash(request, length) for length in range(shortest, longest + 1, hash_step)]

        if not self.geometry.is_recurrent:
            self.ledger.inherit(holding, request_id in self._partial_hit_reqs, own_hashes)

    def allocate_external_computed_blocks(
        self, request_id: str, num_local_computed_tokens: int, num_external_computed_tokens: int, **kwargs: Any
    ) -> None:
        """Blocks for a connector's load."""
        num_held_before = len(self._sync_holding(request_id).block_ids)
        super().allocate_external_computed_blocks(
            request_id, num_local_computed_tokens, num_external_computed_tokens, **kwargs
        )
        holding = self._sync_holding(request_id)
        if self.races:
            self.races.note_load(holding, num_held_before)
        if not self.geometry.is_recurrent:
            start = num_local_computed_tokens
            tokens = self.requests[request_id].all_token_ids[start : start + num_external_computed_tokens]
            self.ledger.load(holding, start, tokens)

    def prepare_prefill_checkpoint(
        self, request: Request, total_computed_tokens: int, **kwargs: Any
    ) -> tuple[int, KVCacheBlock] | None:
        """Only a Mamba manager is asked."""
        checkpoint = super().prepare_prefill_checkpoint(request, total_computed_tokens, **kwargs)
        if checkpoint is not None:
            offset, block = checkpoint
            self.ledger.checkpoint(
                self._sync_holding(request.request_id), total_computed_tokens, offset, block.block_id
            )
        return checkpoint

    def _apply_cow(self, request_id: str, block_idx: int, source_block: KVCacheBlock, cow_block: KVCacheBlock) -> None:
        """A copy-on-write. The holding is taken first, while it still has the source."""
        holding = self._sync_holding(request_id)
        super()._apply_cow(request_id, block_idx, source_block, cow_block)
        self.ledger.copy(holding, block_idx, cow_block.block_id)

    def _remove_blocks_in_range(self, request_id: str, first_block: int, last_block: int) -> None:
        """Frees the blocks that a window has left behind."""
        holding = self.ledger.live[self.kv_cache_group_id].get(request_id)
        if holding is not None:
            end_index = min(last_block, len(holding.block_ids))
            if holding.num_released < end_index:
                self._hide_lost_blocks(holding, end_index)
                self._release(holding, end_index)
        super()._remove_blocks_in_range(request_id, first_block, last_block)

    def _hide_lost_blocks(self, holding: Holding, end_index: int) -> None:
        """Keeps vLLM from freeing a block that is now another request's, which would spread the fault."""
        blocks = self.req_to_blocks[holding.request_id]
        for block_index in range(holding.num_released, end_index):
            block = blocks[block_index]
            if not block.is_null and self.ledger.tags[block.block_id] != holding.tags[block_index]:
                # A stand-in, because vLLM stops freeing when it meets the real null block.
                blocks[block_index] = KVCacheBlock(-1, is_null=True)

    def pop_blocks_for_free(self, request_id: str) -> list[KVCacheBlock]:
        """Leaves out a block that is now another request's, as `_hide_lost_blocks` does, or that is listed twice."""
        holding = self._sync_holding(request_id)
        self._release(holding, len(holding.block_ids))
        self.ledger.retire(holding)

        own_tags = set(holding.tags)
        own_blocks = []
        for block in super().pop_blocks_for_free(request_id):
            tag = self.ledger.tags[block.block_id]
            if tag in own_tags:
                own_tags.remove(tag)
                own_blocks.append(block)
        return own_blocks

    def _release(self, holding: Holding, end_index: int) -> None:
        request = self.requests.get(holding.request_id)
        if self.races and request is not None and request.num_in_flight_tokens and not self.geometry.is_recurrent:
            first_in_flight = max(request.num_computed_tokens - request.num_in_flight_tokens, 0)
            first_read_index = self.geometry.first_read(first_in_flight) // self.block_size
            self.races.note_free(holding, max(first_read_index, holding.num_released), end_index)
        self.ledger.release(holding, end_index)


class TaggingFullAttentionManager(TaggingManager, FullAttentionManager):
    pass


class TaggingSlidingWindowManager(TaggingManager, SlidingWindowManager):
    pass


class TaggingChunkedLocalAttentionManager(TaggingManager, ChunkedLocalAttentionManager):
    pass


class TaggingMambaManager(TaggingManager, MambaManager):
    pass
