"""A prefill pool's worker. It sets the staging buffer aside at start-up, and has it filled at the end of a step."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.device_allocator.alloc_conf import non_expandable_allocations
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.platforms import current_platform
from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.worker_base import WorkerBase

from attention_backends.int4.specs import RECENT_SUFFIX
from attention_backends.kernels.int4.layout import RECENT_TOKENS, SLOTS_PER_FP16_ROW
from engine_ext.extend.outputs import WrappedOutput
from engine_ext.guard.worker.worker import GuardedWorker
from engine_ext.handoff.checksums import ChecksumReport, PendingChecksums
from engine_ext.handoff.layers import describe_layer
from engine_ext.handoff.prefill.staging import StagingBuffer, StagingOrder
from engine_ext.loading.report import ReportingWorker
from quant_methods.formats import HANDOFF_FORMATS, INT4_CACHE
from quant_methods.options import Options

# By default the staging buffer holds the tokens of so many full steps, or the longest prompt if that is more.
_DEFAULT_STAGED_STEPS = 16


class PendingStagedOutput(WrappedOutput):
    """Holds a step's tokens back until its blocks are staged, since the decode pool may read them at once."""

    def __init__(self, output: ModelRunnerOutput | AsyncModelRunnerOutput, staged: Sequence[PendingChecksums]) -> None:
        self.output = output
        self._staged = staged

    def get_output(self) -> ModelRunnerOutput:
        # An output that is ready may be the empty one that vLLM shares between steps, so it is copied.
        output = self.output.get_output() if isinstance(self.output, AsyncModelRunnerOutput) else copy(self.output)
        if output.kv_connector_output is None:
            output.kv_connector_output = KVConnectorOutput()
        checksums = []
        for pending in self._staged:
            checksums += pending.read()
        output.kv_connector_output.kv_connector_worker_meta = ChecksumReport(checksums)
        return output


class StagingWorker(WorkerBase):
    """A mixin over vLLM's worker. Its overrides stand in the order in which vLLM calls them."""

    options: Options
    _staging_orders: Sequence[StagingOrder] = ()  # Of the step that is running.

    @property
    def _staging_format(self) -> str:
        return HANDOFF_FORMATS[self.options.decode_cache]

    def _num_wanted_staging_blocks(self) -> int:
        num_tokens = self.options.staging_tokens
        if num_tokens is None:
            step_tokens = self.scheduler_config.max_num_batched_tokens
            num_tokens = max(self.model_config.max_model_len, _DEFAULT_STAGED_STEPS * step_tokens)
        return max(cdiv(num_tokens, self.cache_config.block_size), self._least_staging_blocks())

    def _least_staging_blocks(self) -> int:
        """The 4-bit cache's recent blocks are short, so even a short prompt may send this many."""
        if self._staging_format != INT4_CACHE:
            return 1
        return cdiv(RECENT_TOKENS * SLOTS_PER_FP16_ROW, self.cache_config.block_size) + 1

    def load_model(self, **kwargs: Any) -> None:
        """vLLM gives a hybrid blocks that are as large as a state. In the decode pool's format, they are longer."""
        super().load_model(**kwargs)
        if self.model_config.is_hybrid and self._staging_format.startswith("fp8"):
            own_format = self.cache_config.cache_dtype
            self.cache_config.cache_dtype = self._staging_format
            current_platform.update_block_size_for_backend(self.vllm_config)
            self.cache_config.cache_dtype = own_format

    def determine_available_memory(self) -> int:
        """The staging buffer comes out of the cache's memory. Unless asked to, it holds no more than the cache."""
        available_bytes = super().determine_available_memory()
        staged_block_bytes = 0
        cached_block_bytes = 0
        for name, layer_config in self.get_kv_cache_layer_configs().items():
            for staged_name in [name, name + RECENT_SUFFIX] if self._staging_format == INT4_CACHE else [name]:
                layer = describe_layer(self.vllm_config, staged_name, layer_config.spec, self._staging_format)
                staged_block_bytes += layer.block_bytes(self.cache_config.block_size)
            cached_block_bytes += layer_config.spec.page_size_bytes

        num_blocks = self._num_wanted_staging_blocks()
        if self.options.staging_tokens is None:
            num_blocks = min(num_blocks, available_bytes // (staged_block_bytes + cached_block_bytes))
            num_blocks = max(num_blocks, self._least_staging_blocks())
        elif num_blocks * staged_block_bytes >= available_bytes:
            raise ValueError(
                'The staging buffer leaves no memory for the cache; lower the snug option "staging_tokens".'
            )
        self._num_reserved_staging_blocks = num_blocks
        return available_bytes - num_blocks * staged_block_bytes

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        """Allocates the staging buffer before warm-up, so that an extensible cache is sized around it."""
        num_blocks = self._agree_on_num_staging_blocks()
        num_tokens = num_blocks * self.cache_config.block_size
        max_model_len = self.model_config.max_model_len
        if num_tokens < max_model_len:
            raise ValueError(
                f"The staging buffer holds {num_tokens:,} tokens, and a prompt may have {max_model_len:,}; "
                'lower --max-model-len, or raise the snug option "staging_tokens".'
            )
        with non_expandable_allocations():  # RDMA cannot follow memory that torch remaps.
            self._staging_buffer = StagingBuffer(
                self.vllm_config, kv_cache_config, self._staging_format, num_blocks, self.device
            )
        super().initialize_from_config(kv_cache_config)
        if not self.cache_config.enable_extensible_kv_cache:
            self._start_sender()

    def _agree_on_num_staging_blocks(self) -> int:
        """The least over all ranks, because NIXL needs each to have the same number."""
        # Fewer may be wanted than were reserved, if vLLM has since lowered max_model_len to fit the cache.
        num_blocks = torch.tensor(min(self._num_reserved_staging_blocks, self._num_wanted_staging_blocks()))
        for group in (get_tp_group(), get_pp_group()):
            torch.distributed.all_reduce(num_blocks, torch.distributed.ReduceOp.MIN, group.cpu_group)
        return int(num_blocks)

    def extend_kv_cache(self, num_blocks: int) -> None:
        super().extend_kv_cache(num_blocks)
        self._start_sender()  # An extensible cache has a connector only now.

    def _start_sender(self) -> None:
        with set_current_vllm_config(self.vllm_config):
            self._sender = get_kv_transfer_group().start_sender(self._staging_buffer)

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        metadata = scheduler_output.kv_connector_metadata  # A warm-up step has none.
        self._staging_orders = () if metadata is None else metadata.staging_orders
        return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        """Stages the step's prompts after sampling, because only then has a drafter written its layers."""
        output = super().sample_tokens(grammar_output)
        if not self._staging_orders:
            return output
        staged = [self._sender.stage(order) for order in self._staging_orders]
        self._staging_orders = ()
        return PendingStagedOutput(output, staged)


class PrefillWorker(ReportingWorker, StagingWorker):
    """With the bases in this order, the start-up message comes after the sender has started, and can describe it."""


class GuardedPrefillWorker(GuardedWorker, StagingWorker):
    """A prefill pool's worker with the guard on."""
