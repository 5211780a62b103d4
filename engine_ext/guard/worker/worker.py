"""The guard in vLLM's worker: one check for each step, after the forward pass and outside any CUDA graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.distributed import get_dcp_group, get_pp_group
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig

from engine_ext.extend.releases import prefill_checkpoints
from engine_ext.extend.subclasses import extend_instance
from engine_ext.guard.connectors import followed_store, is_store_writer
from engine_ext.guard.executor import PendingCheckedOutput, PendingLoneVerdict
from engine_ext.guard.groups import guarded_groups
from engine_ext.guard.messages import Update, Verdict, update_of
from engine_ext.guard.worker.checkpoints import stray_checkpoints
from engine_ext.guard.worker.gaps import gaps_in_groups, gaps_in_settings
from engine_ext.guard.worker.inspector import Inspection, Inspector
from engine_ext.guard.worker.layers import layers_of
from engine_ext.guard.worker.replies import reply_from_a_thread
from engine_ext.guard.worker.runner import RecordingRunner
from engine_ext.guard.worker.self_test import self_test
from engine_ext.guard.worker.verdict import PendingVerdict
from engine_ext.loading.report import ReportingWorker


class GuardedWorker(ReportingWorker):
    # Of the present step.
    _inspection: Inspection | None = None
    _read_verdict: Callable[[], Verdict] | None = None
    _reply_class = PendingCheckedOutput

    # A step.

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        runner = self.model_runner
        runner.attention_inputs = None
        self._inspection = None
        self._read_verdict = None
        update = update_of(scheduler_output)
        if update is None:
            return super().execute_model(scheduler_output)

        self.inspector.begin(update)
        has_tokens = scheduler_output.total_num_scheduled_tokens > 0
        if self.device.type == "cpu":
            # A GPU's forward pass hides the host's work. A CPU's empties the processor's caches, which makes the same
            # work slower afterwards. So there, all that does not need the pass comes before it.
            runner.before_forward = partial(self._prepare, update, has_tokens)
        try:
            output = super().execute_model(scheduler_output)
        finally:
            runner.before_forward = None

        # The check cannot wait for `sample_tokens`, where a drafter overwrites attention's inputs.
        self._read_verdict = self._start_check(update, has_tokens)
        self._reply_class = PendingCheckedOutput if update.output_rank in (None, self.rank) else PendingLoneVerdict
        return self._with_verdict(output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        return self._with_verdict(super().sample_tokens(grammar_output))

    def _with_verdict(self, output: Any) -> Any:
        """`execute_model` gives no output if `sample_tokens` is to follow. The verdict goes with whichever does."""
        if output is None or self._read_verdict is None:
            return output
        return self._reply_class(output, self._read_verdict)

    def _prepare(self, update: Update, has_tokens: bool) -> Inspection:
        """Applies the update on the step's first call. A later call gets the same result."""
        if self._inspection is None:
            runner = self.model_runner
            group_inputs = runner.recorded_inputs(self.inspector.groups) if has_tokens else {}
            self._inspection = self.inspector.prepare(update, runner.req_states.req_id_to_index, group_inputs)
        return self._inspection

    def _start_check(self, update: Update, has_tokens: bool) -> Callable[[], Verdict] | None:
        """Launches the kernels, and returns what reads the verdict. None breaks the rule `no verdict`."""
        groups = self.inspector.groups
        inspection = self._prepare(update, has_tokens)
        results = self.inspector.run(update, inspection)
        if not inspection.groups:
            if has_tokens and groups:
                return None  # Attention ran on inputs that the guard did not see, so the scheduler must stop the step.
            return PendingVerdict(update.step, self.rank, results, groups=(), request_ids=(), strays=()).read

        batch = self.model_runner.attention_inputs.batch
        strays = stray_checkpoints(update, batch.req_ids, prefill_checkpoints(batch), groups)
        return PendingVerdict(update.step, self.rank, results, list(groups), batch.req_ids, strays).read

    # Start-up.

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
            if self.options.checksums and not geometry.is_recurrent and (own_layers := layers_of(runner, group)):
                layers[group] = own_layers
        num_blocks = kv_cache_config.num_blocks
        self.inspector = Inspector(groups, table_widths, num_blocks, runner.max_num_reqs, self.device, layers)
        self._gaps = list(gaps_in_groups(runner.kv_cache_config, groups, layers))
        if self.vllm_config.parallel_config.pipeline_parallel_size > 1 and not get_pp_group().is_last_rank:
            reply_from_a_thread()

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
