"""A prefill pool's worker: it sets the staging buffer aside, and fills it at the end of a step."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.device_allocator.alloc_conf import non_expandable_allocations
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.worker_base import WorkerBase

from engine_ext.extend.outputs import WrappedOutput
from engine_ext.guard.worker.worker import GuardedWorker
from engine_ext.handoff.checksums import Pending, Reports
from engine_ext.handoff.layers import describe_layer
from engine_ext.handoff.prefill.staging import Order, Staging
from engine_ext.loading.report import ReportingWorker
from quant_methods.formats import HANDOFF_FORMATS
from quant_methods.options import Options

_STEPS = 16  # By default the pool holds the tokens of this many full steps, or the longest prompt if that is more.


class PendingStagedOutput(WrappedOutput):
    """Holds a step's tokens back until its blocks are staged, since the decode pool may read them at once."""

    def __init__(self, output: ModelRunnerOutput | AsyncModelRunnerOutput, staged: Sequence[Pending]) -> None:
        self.output, self.staged = output, staged

    def get_output(self) -> ModelRunnerOutput:
        output = self.output.get_output() if isinstance(self.output, AsyncModelRunnerOutput) else copy(self.output)
        output.kv_connector_output = output.kv_connector_output or KVConnectorOutput()
        checksums = [found for pending in self.staged for found in pending.read()]
        output.kv_connector_output.kv_connector_worker_meta = Reports(checksums)
        return output


class StagingWorker(WorkerBase):
    options: Options
    _orders: Sequence[Order] = ()

    def _wanted_blocks(self) -> int:
        default = max(self.model_config.max_model_len, _STEPS * self.scheduler_config.max_num_batched_tokens)
        tokens = self.options.staging_tokens or default
        return -(-tokens // self.cache_config.block_size)

    def determine_available_memory(self) -> int:
        """The staging buffer comes out of the cache's memory. Unless asked to, it holds no more than the cache."""
        available, options = super().determine_available_memory(), self.options
        self._format, staged, cached = HANDOFF_FORMATS[options.decode_cache], 0, 0
        for name, layer in self.get_kv_cache_layer_configs().items():
            token_bytes = describe_layer(self.vllm_config, name, layer.spec, self._format).token_bytes
            staged, cached = staged + token_bytes * self.cache_config.block_size, cached + layer.spec.page_size_bytes
        self._reserved = self._wanted_blocks()
        if options.staging_tokens is None:
            self._reserved = min(self._reserved, available // (staged + cached))
        elif self._reserved * staged >= available:
            raise ValueError(
                'The staging buffer leaves no memory for the cache; lower the snug option "staging_tokens".'
            )
        return available - self._reserved * staged

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        """Allocates before warm-up, so that an extensible cache is sized around the staging buffer."""
        least = torch.tensor(min(self._reserved, self._wanted_blocks()))
        for group in (get_tp_group(), get_pp_group()):  # NIXL needs every rank to have the same number of blocks.
            torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN, group.cpu_group)
        blocks, longest = int(least), self.model_config.max_model_len
        if (tokens := blocks * self.cache_config.block_size) < longest:
            raise ValueError(
                f"The staging buffer holds {tokens:,} tokens, and a prompt may have {longest:,}; "
                'lower --max-model-len, or raise the snug option "staging_tokens".'
            )
        with non_expandable_allocations():  # RDMA cannot follow memory that torch remaps.
            self._staging = Staging(self.vllm_config, kv_cache_config, self._format, blocks, self.device)
        super().initialize_from_config(kv_cache_config)
        if not self.cache_config.enable_extensible_kv_cache:
            self._open()

    def extend_kv_cache(self, num_blocks: int) -> None:
        super().extend_kv_cache(num_blocks)
        self._open()  # An extensible cache has a connector only now.

    def _open(self) -> None:
        with set_current_vllm_config(self.vllm_config):
            self.sender = get_kv_transfer_group().open(self._staging)

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        self._orders = getattr(scheduler_output.kv_connector_metadata, "orders", ())  # Warm-up steps have none.
        return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        """Only now has a drafter written its layers."""
        output, orders, self._orders = super().sample_tokens(grammar_output), self._orders, ()
        return PendingStagedOutput(output, [*map(self.sender.stage, orders)]) if orders else output


class PrefillWorker(ReportingWorker, StagingWorker):
    """In this order, the start-up message comes after the connector has opened."""


class GuardedPrefillWorker(GuardedWorker, StagingWorker):
    pass
