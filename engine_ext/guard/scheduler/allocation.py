"""The ledger's view of vLLM's block pool and cache managers: it hears of each grant, hit and publication."""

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

from attention_backends.guard.tags.reference import Geometry
from engine_ext.extend.subclasses import extend_instance
from engine_ext.guard.scheduler.ledger import Holding, Ledger
from engine_ext.guard.scheduler.races import Races


def watch(
    manager: KVCacheManager, ledger: Ledger, requests: Mapping[str, Request], races: Races | None = None
) -> list["TaggingManager"]:
    pool, members = manager.block_pool, []
    extend_instance(pool, TaggingPool)
    pool.ledger = ledger
    pool.stamped_groups = {}
    for group, geometry in ledger.groups.items():
        members.append(member := manager.coordinator.single_type_managers[group])
        extend_instance(member, TaggingManager)
        member.ledger, member.geometry, member.requests, member.races = ledger, geometry, requests, races
        if not geometry.states:  # Mamba moves hashes from block to block, so its states get the owner rule alone.
            pool.stamped_groups[group] = member.req_to_blocks
    return members


class TaggingPool(BlockPool):
    ledger: Ledger
    stamped_groups: dict[int, Mapping[str, Sequence[KVCacheBlock]]]  # Each with its requests' blocks.

    def own_hash(self, request: Request, num_tokens: int) -> BlockHash:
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
        if kv_cache_group_id in self.stamped_groups:
            holding = self.ledger.holding(request.request_id, kv_cache_group_id, blocks)
            for index in range(num_cached_blocks, num_full_blocks):
                if not self.ledger.fill(holding, index, self.own_hash(request, (index + 1) * block_size)):
                    # It is another's now, and vLLM would stop on an assertion before the verdict could come.
                    block_mask = list(block_mask or [True] * (num_full_blocks - num_cached_blocks))
                    block_mask[index - num_cached_blocks] = False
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
        if kv_cache_group_id in self.stamped_groups:
            blocks = self.stamped_groups[kv_cache_group_id][request.request_id]
            holding = self.ledger.holding(request.request_id, kv_cache_group_id, blocks)
            self.ledger.publish_part(holding, (num_tokens - 1) // block_size, self.own_hash(request, num_tokens))
        return super().cache_partial_block(request, block, num_tokens, kv_cache_group_id, block_size, **kwargs)

    def reset_prefix_cache(self) -> bool:
        if (done := super().reset_prefix_cache()) and self.ledger.seals:
            self.ledger.seals.forget()
        return done


class TaggingManager(SingleTypeKVCacheManager):
    ledger: Ledger
    geometry: Geometry
    requests: Mapping[str, Request]
    races: Races | None

    def _holding(self, request_id: str) -> Holding:
        return self.ledger.holding(request_id, self.kv_cache_group_id, self.req_to_blocks.get(request_id, ()))

    def send_expectations(self, request_ids: Iterable[str], admitted: bool) -> None:
        """For the scheduled requests that have new blocks. The workers give an admitted one a fresh row."""
        ledger, group = self.ledger, self.kv_cache_group_id
        seals_here = ledger.seals and not (self.enable_caching or self.geometry.states)  # Or as it is published.
        for request_id in request_ids:
            holding = ledger.holding(request_id, group, self.req_to_blocks[request_id])
            first, holding.sent = 0 if admitted else holding.sent, len(holding.tags)
            ledger.update.expectations.append((request_id, group, first, holding.tags[first:]))
            if admitted and ledger.seals:  # Not at the hit itself, which a connector's load may follow.
                ledger.seals.due += holding.blocks[holding.passed : holding.inherited]
            if seals_here:
                request = self.requests[request_id]
                for index in range(
                    holding.full, min(request.num_computed_tokens, request.num_tokens) // self.block_size
                ):
                    ledger.fill(holding, index, b"")

    def add_local_computed_blocks(
        self,
        request_id: str,
        new_computed_blocks: Sequence[KVCacheBlock],
        num_local_computed_tokens: int,
        num_external_computed_tokens: int,
    ) -> None:
        super().add_local_computed_blocks(
            request_id, new_computed_blocks, num_local_computed_tokens, num_external_computed_tokens
        )
        request, pool, holding = self.requests[request_id], self.block_pool, self._holding(request_id)

        def hashes(index: int) -> list[BlockHash]:
            # Another group may cut a hit short inside a block, which was then found under a longer hash.
            end = min((index + 1) * self.block_size, len(request.block_hashes) * pool.hash_block_size)
            lengths = range(min(end, num_local_computed_tokens), end + 1, pool.hash_block_size)
            return [pool.own_hash(request, length) for length in lengths]

        if not self.geometry.states:
            self.ledger.inherit(holding, request_id in self._partial_hit_reqs, hashes)

    def allocate_external_computed_blocks(
        self, request_id: str, num_local_computed_tokens: int, num_external_computed_tokens: int, **kwargs: Any
    ) -> None:
        start, count = num_local_computed_tokens, num_external_computed_tokens
        held = len(self._holding(request_id).blocks)
        super().allocate_external_computed_blocks(request_id, start, count, **kwargs)
        holding = self._holding(request_id)
        if self.races:
            self.races.loading(holding, held)
        if not self.geometry.states:
            self.ledger.load(holding, start, self.requests[request_id].all_token_ids[start : start + count])

    def prepare_prefill_checkpoint(
        self, request: Request, total_computed_tokens: int, **kwargs: Any
    ) -> tuple[int, KVCacheBlock] | None:
        """Only a Mamba manager is asked."""
        checkpoint = super().prepare_prefill_checkpoint(request, total_computed_tokens, **kwargs)
        if checkpoint is not None:
            offset, block = checkpoint
            self.ledger.checkpoint(self._holding(request.request_id), total_computed_tokens, offset, block.block_id)
        return checkpoint

    def _apply_cow(self, request_id: str, block_idx: int, source_block: KVCacheBlock, cow_block: KVCacheBlock) -> None:
        holding = self._holding(request_id)
        super()._apply_cow(request_id, block_idx, source_block, cow_block)
        self.ledger.copy(holding, block_idx, cow_block.block_id)

    def _remove_blocks_in_range(self, request_id: str, first_block: int, last_block: int) -> None:
        """Frees the blocks that a window has passed, with the care of `pop_blocks_for_free`."""
        holding = self.ledger.live[self.kv_cache_group_id].get(request_id)
        if holding is not None and holding.passed < (end := min(last_block, len(holding.blocks))):
            blocks = self.req_to_blocks[request_id]
            for index in range(holding.passed, end):
                block = blocks[index]
                if not block.is_null and self.ledger.tags[block.block_id] != abs(holding.tags[index]):
                    blocks[index] = KVCacheBlock(-1, is_null=True)  # Not the null block itself, where vLLM would stop.
            self._let_go(holding, end)
        super()._remove_blocks_in_range(request_id, first_block, last_block)

    def pop_blocks_for_free(self, request_id: str) -> list[KVCacheBlock]:
        """Leaves out a block that is now another's: freeing it would spread the fault."""
        holding = self._holding(request_id)
        self._let_go(holding, len(holding.blocks))
        self.ledger.release(holding)
        own, blocks = set(map(abs, holding.tags)), []
        for block in super().pop_blocks_for_free(request_id):
            if (tag := self.ledger.tags[block.block_id]) in own:
                own.remove(tag)
                blocks.append(block)
        return blocks

    def _let_go(self, holding: Holding, end: int) -> None:
        request = self.requests.get(holding.request_id)
        if self.races and request is not None and request.num_in_flight_tokens and not self.geometry.states:
            settled = max(request.num_computed_tokens - request.num_in_flight_tokens, 0)
            self.races.freed(holding, max(self.geometry.first_read(settled) // self.block_size, holding.passed), end)
        self.ledger.let_go(holding, end)


class TaggingFullAttentionManager(TaggingManager, FullAttentionManager):
    pass


class TaggingSlidingWindowManager(TaggingManager, SlidingWindowManager):
    pass


class TaggingChunkedLocalAttentionManager(TaggingManager, ChunkedLocalAttentionManager):
    pass


class TaggingMambaManager(TaggingManager, MambaManager):
    pass
