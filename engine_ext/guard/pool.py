"""The ledger's view of vLLM's block pool and cache managers: it hears of each grant, hit and publication."""

from collections.abc import Mapping, Sequence
from typing import Any

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import BlockHashWithGroupId, KVCacheBlock, make_block_hash_with_group_id
from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager
from vllm.v1.request import Request

from engine_ext.guard.ledger import Holding, Ledger
from engine_ext.subclasses import extend_instance


def watch(manager: KVCacheManager, ledger: Ledger, requests: Mapping[str, Request]) -> None:
    pool = manager.block_pool
    extend_instance(pool, "TaggingPool")
    pool.ledger = ledger
    for group in ledger.page_tokens:
        member = manager.coordinator.single_type_managers[group]
        extend_instance(member, "TaggingManager")
        member.ledger, member.requests = ledger, requests


class TaggingPool(BlockPool):
    ledger: Ledger

    def own_key(self, request: Request, group: int, num_tokens: int) -> BlockHashWithGroupId:
        """The cache key of the request's first tokens, from its own hashes."""
        return make_block_hash_with_group_id(request.block_hashes[num_tokens // self.hash_block_size - 1], group)

    def get_new_blocks(self, num_blocks: int) -> list[KVCacheBlock]:
        blocks = super().get_new_blocks(num_blocks)
        self.ledger.grant(block.block_id for block in blocks)
        return blocks

    def cache_full_blocks(
        self,
        request: Request,
        blocks: list[KVCacheBlock],
        num_cached_blocks: int,
        num_full_blocks: int,
        block_size: int,
        kv_cache_group_id: int,
        block_mask: list[bool] | None = None,
    ) -> None:
        super().cache_full_blocks(
            request, blocks, num_cached_blocks, num_full_blocks, block_size, kv_cache_group_id, block_mask
        )
        for index in range(num_cached_blocks, num_full_blocks):
            self._publish(request, kv_cache_group_id, (index + 1) * block_size, block_size)

    def cache_partial_block(
        self,
        request: Request,
        block: KVCacheBlock,
        num_tokens: int,
        kv_cache_group_id: int,
        block_size: int,
        replace_existing_hashes: bool = False,
    ) -> BlockHashWithGroupId | None:
        self._publish(request, kv_cache_group_id, num_tokens, block_size)
        return super().cache_partial_block(
            request, block, num_tokens, kv_cache_group_id, block_size, replace_existing_hashes
        )

    def _publish(self, request: Request, group: int, num_tokens: int, block_size: int) -> None:
        if group in self.ledger.page_tokens:
            holding, key = self.ledger.holding(request.request_id, group), self.own_key(request, group, num_tokens)
            self.ledger.publish(holding, (num_tokens - 1) // block_size, key, whole=num_tokens % block_size == 0)


class TaggingManager(SingleTypeKVCacheManager):
    ledger: Ledger
    requests: Mapping[str, Request]

    def _holding(self, request_id: str) -> Holding:
        return self.ledger.holding(request_id, self.kv_cache_group_id)

    def _take_new_pages(self, request_id: str) -> Holding:
        holding = self._holding(request_id)
        self.ledger.take(holding, [block.block_id for block in self.req_to_blocks[request_id][len(holding.pages) :]])
        return holding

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
        request, pool = self.requests[request_id], self.block_pool

        def keys(index: int) -> list[BlockHashWithGroupId]:
            # Another group may cut a hit short inside a page, which was then found under a longer key.
            end = min((index + 1) * self.block_size, len(request.block_hashes) * pool.hash_block_size)
            lengths = range(min(end, num_local_computed_tokens), end + 1, pool.hash_block_size)
            return [pool.own_key(request, self.kv_cache_group_id, length) for length in lengths]

        pages = [block.block_id for block in self.req_to_blocks[request_id]]
        self.ledger.inherit(self._holding(request_id), pages, keys)

    def allocate_external_computed_blocks(
        self, request_id: str, num_local_computed_tokens: int, num_external_computed_tokens: int, **kwargs: Any
    ) -> None:
        start, count = num_local_computed_tokens, num_external_computed_tokens
        super().allocate_external_computed_blocks(request_id, start, count, **kwargs)
        tokens = self.requests[request_id].all_token_ids[start : start + count]
        self.ledger.load(self._take_new_pages(request_id), start, tokens)

    def allocate_new_blocks(self, request_id: str, num_tokens: int, num_tokens_main_model: int) -> list[KVCacheBlock]:
        blocks = super().allocate_new_blocks(request_id, num_tokens, num_tokens_main_model)
        if blocks:
            self._take_new_pages(request_id)
        return blocks

    def _apply_cow(self, request_id: str, block_idx: int, source_block: KVCacheBlock, cow_block: KVCacheBlock) -> None:
        super()._apply_cow(request_id, block_idx, source_block, cow_block)
        self.ledger.copy(self._holding(request_id), block_idx, cow_block.block_id)

    def _remove_blocks_in_range(self, request_id: str, first_block: int, last_block: int) -> None:
        """Frees the pages that a window has passed, with the care of `pop_blocks_for_free`."""
        blocks = self.req_to_blocks.get(request_id, ())
        for index in reversed(range(first_block, min(last_block, len(blocks)))):
            if blocks[index].is_null:
                break
            holding = self._holding(request_id)
            if not blocks[index].ref_cnt or self.ledger.tags[blocks[index].block_id] != abs(holding.tags[index]):
                blocks[index] = KVCacheBlock(-1, is_null=True)  # Not the null block itself, where vLLM would stop.
        super()._remove_blocks_in_range(request_id, first_block, last_block)

    def pop_blocks_for_free(self, request_id: str) -> list[KVCacheBlock]:
        """Leaves out a page that is free already or is now another's: freeing it would spread the fault."""
        holding = self.ledger.release(request_id, self.kv_cache_group_id)
        own, blocks = set(map(abs, holding.tags if holding else ())), []
        for block in super().pop_blocks_for_free(request_id):
            if (tag := self.ledger.tags[block.block_id]) in own and block.ref_cnt > 0:
                own.remove(tag)
                blocks.append(block)
        return blocks
