"""Mixins for vLLM's `BlockPool` and cache managers, through which the ledger hears of each grant, hit and release."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import BlockHash, BlockHashWithGroupId, KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    CircularBufferManager,
    FullAttentionManager,
    MambaManager,
    SingleTypeKVCacheManager,
    SlidingWindowManager,
)
from vllm.v1.request import Request

from attention_backends.guard.geometry import Geometry
from engine_ext.extend.subclasses import extend_instance
from engine_ext.guard.scheduler.audits import Audits
from engine_ext.guard.scheduler.holding import Holding
from engine_ext.guard.scheduler.ledger import Ledger
from engine_ext.guard.scheduler.loads import Loads
from engine_ext.guard.scheduler.races import Races


def watch(
    cache_manager: KVCacheManager,
    requests: Mapping[str, Request],
    ledger: Ledger,
    audits: Audits,
    loads: Loads,
    races: Races | None,
) -> list["TaggingManager"]:
    """Extends the block pool, and the manager of each of the ledger's groups. Returns those managers."""
    block_pool = cache_manager.block_pool
    extend_instance(block_pool, TaggingBlockPool)
    block_pool.ledger = ledger
    block_pool.blocks_by_group = {}

    managers = []
    for group, geometry in ledger.groups.items():
        manager = cache_manager.coordinator.single_type_managers[group]
        extend_instance(manager, TaggingManager)
        manager.ledger = ledger
        manager.geometry = geometry
        manager.requests = requests
        manager.audits = audits
        manager.loads = loads
        manager.races = races
        managers.append(manager)
        block_pool.blocks_by_group[group] = manager.req_to_blocks
    return managers


class TaggingBlockPool(BlockPool):
    ledger: Ledger
    blocks_by_group: dict[int, Mapping[str, Sequence[KVCacheBlock]]]  # For each guarded group, by request id.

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
        geometry = self.ledger.groups.get(kv_cache_group_id)
        if geometry is not None and geometry.is_recurrent:
            for block_index in range(num_cached_blocks, num_full_blocks):
                if not blocks[block_index].is_null and (not block_mask or block_mask[block_index - num_cached_blocks]):
                    block_hash = self.own_hash(request, (block_index + 1) * block_size)
                    self.ledger.publish_state(blocks[block_index].block_id, block_hash, kv_cache_group_id)
        elif geometry is not None:
            holding = self.ledger.sync_holding(request.request_id, kv_cache_group_id, blocks)
            for block_index in range(num_cached_blocks, num_full_blocks):
                block_hash = self.own_hash(request, (block_index + 1) * block_size)
                may_cache = self.ledger.publish(holding, block_index, block_hash)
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
        geometry = self.ledger.groups.get(kv_cache_group_id)
        if geometry is not None and geometry.is_recurrent:
            self.ledger.publish_state(block.block_id, self.own_hash(request, num_tokens), kv_cache_group_id)
        elif geometry is not None:
            blocks = self.blocks_by_group[kv_cache_group_id][request.request_id]
            holding = self.ledger.sync_holding(request.request_id, kv_cache_group_id, blocks)
            block_index = (num_tokens - 1) // block_size
            self.ledger.publish_part(holding, block_index, self.own_hash(request, num_tokens))
        return super().cache_partial_block(request, block, num_tokens, kv_cache_group_id, block_size, **kwargs)

    def move_block_hashes(self, src_block: KVCacheBlock, dst_block: KVCacheBlock) -> None:
        self.ledger.move_state(src_block.block_id, dst_block.block_id)
        super().move_block_hashes(src_block, dst_block)


class TaggingManager(SingleTypeKVCacheManager):
    """For one cache group."""

    ledger: Ledger
    geometry: Geometry
    requests: Mapping[str, Request]
    audits: Audits
    loads: Loads
    races: Races | None

    def sync_holding(self, request_id: str) -> Holding:
        return self.ledger.sync_holding(request_id, self.kv_cache_group_id, self.req_to_blocks.get(request_id, ()))

    def note_admitted(self, request_id: str, num_cached_tokens: int) -> None:
        """The workers give the request a fresh row, so all its tags go into the step's `Update`."""
        holding = self.sync_holding(request_id)
        self.ledger.update.expectations.append((request_id, holding.group, 0, holding.expected_tags(0)))
        holding.num_sent = len(holding.tags)
        if holding.first_output is None:  # A streaming session is admitted again for each input.
            holding.first_output = self.requests[request_id].num_output_tokens
            self.audits.admit(holding, num_cached_tokens)

    def note_new_blocks(self, request_ids: Iterable[str]) -> None:
        """These requests were running already, so only their new tags go into the step's `Update`."""
        ledger = self.ledger
        group = self.kv_cache_group_id
        for request_id in request_ids:
            holding = ledger.sync_holding(request_id, group, self.req_to_blocks[request_id])
            new_tags = holding.expected_tags(holding.num_sent).tolist()  # A short list pickles faster than an array.
            ledger.update.expectations.append((request_id, group, holding.num_sent, new_tags))
            holding.num_sent = len(holding.tags)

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
        holding = self.sync_holding(request_id)
        hash_step = self.block_pool.hash_block_size

        def own_hashes(block_index: int) -> list[BlockHash]:
            longest = min((block_index + 1) * self.block_size, len(request.block_hashes) * hash_step)
            if self.geometry.is_recurrent:  # Its hit may be shorter than the request's, which a connector completes.
                shortest = block_index * self.block_size + hash_step
            else:  # Another group may cut a hit short inside a block, which was then found under a longer hash.
                shortest = min(longest, num_local_computed_tokens)
            return [self.block_pool.own_hash(request, length) for length in range(shortest, longest + 1, hash_step)]

        self.ledger.inherit(holding, own_hashes)

    def allocate_external_computed_blocks(
        self, request_id: str, num_local_computed_tokens: int, num_external_computed_tokens: int, **kwargs: Any
    ) -> None:
        """Blocks for a connector's load."""
        num_held_before = len(self.sync_holding(request_id).block_ids)
        super().allocate_external_computed_blocks(
            request_id, num_local_computed_tokens, num_external_computed_tokens, **kwargs
        )
        holding = self.sync_holding(request_id)
        if self.races:
            self.races.note_load(holding, num_held_before)
        self.loads.start(holding, num_local_computed_tokens, num_local_computed_tokens + num_external_computed_tokens)

    def prepare_prefill_checkpoint(
        self, request: Request, total_computed_tokens: int, **kwargs: Any
    ) -> tuple[int, KVCacheBlock] | None:
        """Only a Mamba manager is asked."""
        checkpoint = super().prepare_prefill_checkpoint(request, total_computed_tokens, **kwargs)
        if checkpoint is not None:
            offset, block = checkpoint
            self.ledger.checkpoint(self.sync_holding(request.request_id), total_computed_tokens, offset, block.block_id)
        return checkpoint

    def _apply_cow(self, request_id: str, block_idx: int, source_block: KVCacheBlock, cow_block: KVCacheBlock) -> None:
        """A copy-on-write. The holding is taken first, while it still has the source."""
        holding = self.sync_holding(request_id)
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
        holding = self.sync_holding(request_id)
        self._release(holding, len(holding.block_ids))
        self.audits.forget(holding)
        self.loads.forget(holding)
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
        self.audits.before_the_step(holding, end_index)
        holding.num_released = end_index


class TaggingFullAttentionManager(TaggingManager, FullAttentionManager):
    pass


class TaggingSlidingWindowManager(TaggingManager, SlidingWindowManager):
    pass


class TaggingChunkedLocalAttentionManager(TaggingManager, ChunkedLocalAttentionManager):
    pass


class TaggingCircularBufferManager(TaggingManager, CircularBufferManager):
    pass


class TaggingMambaManager(TaggingManager, MambaManager):
    pass
