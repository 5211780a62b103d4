"""The guard in vLLM's worker: one check for each step, after the forward pass and outside any CUDA graph."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from vllm.distributed import get_dcp_group, get_pp_group
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig

from engine_ext.extend.releases import prefill_checkpoints
from engine_ext.extend.subclasses import extend_instance
from engine_ext.guard.connectors import followed_store, is_store_writer
from engine_ext.guard.executor import PendingCheckedOutput, PendingLoneVerdict
from engine_ext.guard.groups import guarded_groups
from engine_ext.guard.messages import Update, update_of
from engine_ext.guard.worker.checkpoints import Stray, stray_checkpoints
from engine_ext.guard.worker.gaps import gaps_in_groups, gaps_in_settings
from engine_ext.guard.worker.inspector import Inspection, Inspector
from engine_ext.guard.worker.layers import layers_of
from engine_ext.guard.worker.replies import reply_from_a_thread
from engine_ext.guard.worker.runner import RecordingRunner
from engine_ext.guard.worker.self_test import self_test
from engine_ext.guard.worker.verdict import PendingVerdict
from engine_ext.loading.report import ReportingWorker


class _Check(NamedTuple):
    """One step's."""

    inspection: Inspection
    verdict: PendingVerdict
    reply_class: type[PendingCheckedOutput] | None  # None if the guard has not seen what attention was given.


class GuardedWorker(ReportingWorker):
    _check: _Check | None = None  # Of the present step.

    # A step.

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        runner = self.model_runner
        runner.attention_inputs = None
        self._check = None
        update = update_of(scheduler_output)
        if update is None:
            return super().execute_model(scheduler_output)

        self.inspector.begin(update)
        has_tokens = scheduler_output.total_num_scheduled_tokens > 0
        if self._prepares_first:
            runner.before_forward = partial(self._prepare, update, has_tokens)
        try:
            output = super().execute_model(scheduler_output)
        finally:
            runner.before_forward = None

        # The check cannot wait for `sample_tokens`, where a drafter overwrites attention's inputs.
        check = self._check or self._prepare(update, has_tokens)
        check.verdict.start_copy(self.inspector.run(update, check.inspection))
        return None if output is None else self._with_verdict(output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        return self._with_verdict(super().sample_tokens(grammar_output))

    def _with_verdict(self, output: Any) -> Any:
        """`execute_model` gives no output if `sample_tokens` is to follow. The verdict goes with whichever does.

        An output without one breaks the rule `no verdict`.
        """
        if output is None or self._check is None or self._check.reply_class is None:
            return output
        return self._check.reply_class(output, self._check.verdict.read)

    def _prepare(self, update: Update, has_tokens: bool) -> _Check:
        """Applies the update on the step's first call. A later call gets the same result."""
        if self._check is not None:
            return self._check
        runner = self.model_runner
        groups = self.inspector.groups
        group_inputs = runner.recorded_inputs(groups) if has_tokens else {}
        inspection = self.inspector.prepare(update, runner.req_states.req_id_to_index, group_inputs)

        request_ids: Sequence[str] = ()
        strays: Sequence[Stray] = ()
        if group_inputs:
            batch = runner.attention_inputs.batch
            request_ids = batch.req_ids
            strays = stray_checkpoints(update, request_ids, prefill_checkpoints(batch), groups)
        verdict = PendingVerdict(update.step, self.rank, inspection.findings, list(groups), request_ids, strays)

        reply_class = PendingCheckedOutput if update.output_rank in (None, self.rank) else PendingLoneVerdict
        is_blind = has_tokens and groups and not group_inputs
        self._check = _Check(inspection, verdict, None if is_blind else reply_class)
        return self._check

    # Start-up.

    def init_device(self) -> None:
        super().init_device()
        if not get_pp_group().is_last_rank:
            reply_from_a_thread()

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        """Allocates before warm-up, so an extensible cache is sized around the guard, and outside what sleep unmaps.

        Such a cache only shrinks from this many blocks. Its addresses stay, as CUDA graphs need them to.
        """
        super().initialize_from_config(kv_cache_config)
        runner = self.model_runner
        extend_instance(runner, RecordingRunner)
        has_cp = self.vllm_config.parallel_config.decode_context_parallel_size > 1
        groups = guarded_groups(self.vllm_config, kv_cache_config, get_dcp_group().rank_in_group if has_cp else 0)
        for geometry in set(groups.values()):
            self_test(geometry, self.device, self.options.checksums)

        table_widths = {}
        layers = {}
        for group, geometry in groups.items():
            table_widths[group] = runner.block_tables.input_block_tables[group].shape[1]
            has_slots = self.options.checksums and not geometry.is_recurrent
            if has_slots and (own_layers := layers_of(runner, group, is_sharded=geometry.cp_size > 1)):
                layers[group] = own_layers
        num_blocks = kv_cache_config.num_blocks
        self.inspector = Inspector(groups, table_widths, num_blocks, runner.max_num_reqs, self.device, layers)
        # A GPU's forward pass hides the host's work. A CPU's empties the processor's caches, which makes the same work
        # slower afterwards. So there, all that does not need the pass comes before it.
        self._prepares_first = self.device.type == "cpu"
        self._gaps = list(gaps_in_groups(runner.kv_cache_config, groups, layers))

    def finish_start_up(self) -> None:
        """An extensible cache has no connector until it has its size."""
        connector = get_kv_transfer_group() if has_kv_transfer_group() else None
        cache = self.model_runner.kv_cache_config
        self.inspector.block_worker.gets_its_own_bytes_back = is_store_writer(followed_store(connector, cache))
        self._gaps += gaps_in_settings(self.vllm_config, self.options, connector, cache)
        super().finish_start_up()

    def describe_guard(self) -> str:
        """Its line of the start-up message."""
        text: str = self.options.guard
        if self.options.checksums:
            text += f", checksums with a scrub every {self.options.scrub_seconds:g} s"
        text += f", {self.inspector.records.nbytes / 2**20:.1f} MiB"
        if self._gaps:
            text += f"; it does not check {', or '.join(self._gaps)}"
        return text
