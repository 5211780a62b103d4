"""A few blocks of a runner's own cache, borrowed for one layer and one sequence before any request has them."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from vllm.forward_context import set_forward_context
from vllm.v1.worker.extensible_kv_cache import ensure_kv_cache_blocks, num_committable_kv_blocks
from vllm.v1.worker.gpu.attn_utils import build_attn_metadata

from attention_backends.int4.specs import RECENT_SUFFIX
from engine_ext.loading.self_check.outcomes import Unchecked


class Pages:
    def __init__(self, runner: Any, layer_name: str, length: int) -> None:
        """`length` is the most positions that are wanted. `self.length` is as many as the cache can hold."""
        self._runner = runner
        self._names = {layer_name, layer_name + RECENT_SUFFIX}
        # By cache group, the attention groups that build these layers' metadata.
        self._groups = [
            [group for group in groups if self._names & set(group.layer_names)] for groups in runner.attn_groups
        ]
        self._block_sizes = {
            index: runner.kv_cache_config.kv_cache_groups[index].block_size
            for index, groups in enumerate(self._groups)
            if groups
        }
        while length > 0 and self._num_blocks(length) > num_committable_kv_blocks(runner):
            length -= 1
        if length < 3:
            raise Unchecked("the cache is too small")
        self.length = length

    def _num_blocks(self, length: int) -> int:
        """With the null block. The groups overlay each other, so no two may have the same block."""
        return 1 + sum(math.ceil(length / size) for size in self._block_sizes.values())

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Afterwards, the blocks have the bytes that they had before."""
        runner = self._runner
        num_blocks = self._num_blocks(self.length)
        ensure_kv_cache_blocks(runner, num_blocks)
        layers = runner.vllm_config.compilation_config.static_forward_context
        parts = []
        for name in self._names & layers.keys():
            cache = layers[name].kv_cache
            kernel_blocks_in_a_block = math.ceil(len(cache) / runner.kv_cache_config.num_blocks)
            parts.append(cache[: num_blocks * kernel_blocks_in_a_block])
        originals = [part.clone() for part in parts]
        try:
            yield
        finally:
            for part, original in zip(parts, originals, strict=True):
                part.copy_(original)

    def step(self, start: int, end: int) -> contextlib.AbstractContextManager[None]:
        """Within it, the layer takes these positions of the sequence as it would in a step of the engine."""
        runner = self._runner
        config = runner.vllm_config
        num_tokens = end - start
        positions = torch.arange(start, end, device=runner.device)
        tables = [torch.zeros_like(table[:1]) for table in runner.block_tables.input_block_tables]
        slots = torch.full((len(tables), num_tokens), -1, device=runner.device)
        first_id = 1
        for index, block_size in self._block_sizes.items():
            block_ids = first_id + torch.arange(math.ceil(self.length / block_size), device=runner.device)
            first_id += len(block_ids)
            block_ids = block_ids.flip(0)  # A backend must follow the table.
            tables[index][0, : len(block_ids)] = block_ids
            slots[index] = block_ids[positions // block_size] * block_size + positions % block_size

        query_start_loc = torch.tensor([0, num_tokens], dtype=torch.int32)
        seq_lens = torch.tensor([end], dtype=torch.int32)
        metadata = build_attn_metadata(
            attn_groups=self._groups,
            num_reqs=1,
            num_tokens=num_tokens,
            query_start_loc_gpu=query_start_loc.to(runner.device),
            query_start_loc_cpu=query_start_loc,
            max_query_len=num_tokens,
            seq_lens=seq_lens.to(runner.device),
            max_seq_len=end,
            block_tables=tables,
            slot_mappings=slots,
            kv_cache_config=runner.kv_cache_config,
            seq_lens_cpu_upper_bound=seq_lens,
            positions=positions,
            is_prefilling=torch.tensor([end < self.length]),
            req_idx=np.zeros(1, np.int32),
        )
        slots_by_layer = {
            name: slots[index]
            for index, groups in enumerate(self._groups)
            for group in groups
            for name in group.layer_names
        }
        counts = torch.full((config.parallel_config.data_parallel_size,), num_tokens, dtype=torch.int32)
        return set_forward_context(metadata, config, num_tokens, counts, slot_mapping=slots_by_layer)
