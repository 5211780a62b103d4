"""Has vLLM's own engine core lay out the cache of some stages, and tells how many blocks a request takes."""

import bisect
from types import SimpleNamespace
from typing import Any

from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor

from engine_ext.cache_format.capacity import RequestBlocks, blocks_of_longest_request
from engine_ext.cli.plan.stages import Stage
from engine_ext.cli.plan.stand_in import as_rank
from engine_ext.extend.requested import requested_options
from engine_ext.guard.groups import guarded_groups
from engine_ext.guard.worker.device_records import bytes_per_block

_AMPLE_BYTES = 1 << 50  # With this much the layout never fails. The blocks' size does not depend on it.
_ANSWERED_BY_STAGES = ("get_kv_cache_layer_configs", "get_supported_kv_cache_layouts", "set_mamba_block_size")


class _PlanningExecutor(Executor):
    """It allocates nothing."""

    def __init__(self, stages: list[Stage]) -> None:
        self.stages = stages
        super().__init__(stages[0].vllm_config)

    def _init_executor(self) -> None:
        self.cache_config.enable_extensible_kv_cache = False  # It has the same blocks, but is sized after a warm-up.

    def check_health(self) -> None:
        pass

    def determine_available_memory(self) -> list[int]:
        return [_AMPLE_BYTES] * len(self.stages)

    def collective_rpc(self, method: Any, timeout: Any = None, args: tuple = (), *others: Any, **named: Any) -> Any:
        answers = []
        for stage in self.stages if method in _ANSWERED_BY_STAGES else ():
            with as_rank(stage.vllm_config, stage.rank):
                answers.append(getattr(stage, method)(*args))
        return answers


class CacheLayout:
    def __init__(self, stages: list[Stage]) -> None:
        self._config = stages[0].vllm_config
        executor = _PlanningExecutor(stages)
        core = SimpleNamespace(model_executor=executor, collective_rpc=executor.collective_rpc)
        # This is vLLM's method without snug's wrapper, which is about block hashes.
        self._cache = EngineCore._initialize_kv_caches.__wrapped__(core, self._config)
        self.model_context: int = self._config.model_config.max_model_len
        self.block_bytes = [stage.bytes_per_block for stage in self._cache.pipeline_stages]  # By stage.

    @property
    def is_empty(self) -> bool:
        return not self._cache.kv_cache_groups

    def guard_bytes_per_block(self) -> int:
        options = requested_options(self._config)
        if options is None or options.guard == "off":
            return 0
        return bytes_per_block(guarded_groups(self._config, self._cache), options.checksums)

    def blocks_of_a_request(self, num_tokens: int) -> RequestBlocks:
        """A window or a recurrent state takes no more as the request grows."""
        model = self._config.model_config
        model.max_model_len = num_tokens  # vLLM gives the figure for the longest request.
        try:
            return blocks_of_longest_request(self._config, self._cache)
        finally:
            model.max_model_len = self.model_context

    def longest_request(self, num_blocks: int) -> int:
        """In tokens. One of the blocks is the null block."""
        lengths = range(1, self.model_context + 1)
        return bisect.bisect_right(lengths, num_blocks - 1, key=lambda length: self.blocks_of_a_request(length).at_peak)
