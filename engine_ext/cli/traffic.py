"""Named requests on an engine that runs in this process and moves only when told to."""

import math
from typing import Any

from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.request import Request

from engine_ext.guard.groups import guarded_groups


class Traffic:
    """Adds requests by name, steps the engine, and keeps each request's latest output."""

    def __init__(self, engine: LLMEngine) -> None:
        self.engine = engine
        self.scheduler = engine.engine_core.engine_core.scheduler
        self.manager = self.scheduler.kv_cache_manager
        self.block_pool = self.manager.block_pool
        self.outputs: dict[str, Any] = {}  # The latest output, by name.
        self.ids: dict[str, str] = {}  # The engine's request id, by name.
        self.cached_tokens = 0  # The prefix hits, summed over all outputs.
        # The geometry of each guarded group of attention layers. Mamba's groups are left out.
        groups = guarded_groups(engine.vllm_config, self.scheduler.kv_cache_config)
        self.groups = {group: geometry for group, geometry in groups.items() if not geometry.is_recurrent}
        self.group = self._group_for_faults()
        self.block_size = self._common_block_size()

    def _group_for_faults(self) -> int:
        """The first group that reads the whole context, or else the first of all."""
        for group, geometry in self.groups.items():
            if not geometry.window and not geometry.chunk:
                return group
        return next(iter(self.groups), 0)

    def _common_block_size(self) -> int:
        """The fewest positions that fill whole blocks in every group. A prefix hit ends at a multiple of it."""
        if self.manager.enable_caching:
            return self.scheduler.block_size
        # The scheduler's own figure would count Mamba's block, which now spans the whole context.
        return math.lcm(*(geometry.span for geometry in self.groups.values()))

    def add(self, name: str, prompt: list[int], params: SamplingParams) -> Request:
        """Returns the scheduler's request. With `params.n` above 1 it has only the children, and this gives None."""
        self.ids[name] = self.engine.add_request(name, tokens_input(prompt), params)
        return self.scheduler.requests.get(self.ids[name])

    def blocks(self, name: str) -> list[Any]:
        """The request's blocks in the group that faults go into, by block index."""
        return list(self.manager.get_blocks(self.ids[name]).blocks[self.group])

    @property
    def is_busy(self) -> bool:
        return bool(self.engine.has_unfinished_requests() or self.scheduler.has_requests())

    def step(self, count: int = 1) -> None:
        for _ in range(count):
            for output in self.engine.step():
                self.outputs[output.request_id] = output.outputs[0]
                self.cached_tokens += output.num_cached_tokens or 0

    def finish(self) -> dict[str, Any]:
        while self.is_busy:
            self.step()
        self.step(2)  # With async scheduling, steps may still be in flight.
        return self.outputs

    def has_leaked(self) -> bool:
        """Whether any block is still held. Call it after `finish`."""
        return self.block_pool.get_usage() > 0 or any(
            block.ref_cnt for block in self.block_pool.blocks if not block.is_null
        )
