"""Named requests on an engine that runs in this process and moves only when told to."""

import math
from typing import Any

from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.request import Request

from engine_ext.guard.groups import guarded_groups


class Traffic:
    def __init__(self, engine: LLMEngine) -> None:
        self.engine, self.scheduler = engine, engine.engine_core.engine_core.scheduler
        self.manager = self.scheduler.kv_cache_manager
        self.pool = self.manager.block_pool
        self.outputs: dict[str, Any] = {}
        self.ids: dict[str, str] = {}
        self.cached_tokens = 0
        # Faults go into one group of attention layers: one that reads the whole context, if there is one.
        groups = guarded_groups(engine.vllm_config, self.scheduler.kv_cache_config)
        self.groups = {group: geometry for group, geometry in groups.items() if not geometry.states}
        self.group = min(self.groups, key=lambda group: any(self.groups[group][1:3]), default=0)
        # A hit ends where every group's blocks do. Without a prefix cache, a block of states spans the whole context.
        spans = (geometry.span for geometry in self.groups.values())
        self.block_size = self.scheduler.block_size if self.manager.enable_caching else math.lcm(*spans)

    def add(self, name: str, prompt: list[int], params: SamplingParams) -> Request:
        self.ids[name] = self.engine.add_request(name, tokens_input(prompt), params)
        return self.scheduler.requests.get(self.ids[name])

    def blocks(self, name: str) -> list[Any]:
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
        self.step(2)  # Steps that were still in flight.
        return self.outputs

    def has_leaked(self) -> bool:
        return self.pool.get_usage() > 0 or any(block.ref_cnt for block in self.pool.blocks if not block.is_null)
