"""The guard in vLLM's worker: one check for each step, after the forward pass and outside any CUDA graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.distributed import get_dcp_group
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig

from engine_ext.extend.releases import prefill_checkpoints
from engine_ext.extend.subclasses import extend_instance
from engine_ext.guard.executor import PendingCheckedOutput
from engine_ext.guard.groups import guarded_groups
from engine_ext.guard.messages import Update, Verdict, update_of
from engine_ext.guard.worker.checkpoints import stray_checkpoints
from engine_ext.guard.worker.inspector import Inspection, Inspector
from engine_ext.guard.worker.layers import has_checksums, layer_views
from engine_ext.guard.worker.offload import OffloadedChecksums, num_offloaded_blocks
from engine_ext.guard.worker.runner import RecordingRunner
from engine_ext.guard.worker.self_test import self_test
from engine_ext.guard.worker.verdict import PendingVerdict
from engine_ext.loading.report import ReportingWorker


class GuardedWorker(ReportingWorker):
    _offloaded: OffloadedChecksums | None = None
    _trusts_loads = False

    # Of the present step.
    _inspection: Inspection | None = None
    _read_verdict: Callable[[], Verdict] | None = None

    # A step.

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        runner = self.model_runner
        runner.attention_inputs = None
        self._inspection = None
        self._read_verdict = None
        update = update_of(scheduler_output)
        if update is None:
            return super().execute_model(scheduler_output)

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
        if self._offloaded is not None:
            self._offloaded.follow(scheduler_output.kv_connector_metadata, update.loads)
        return self._with_verdict(output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        return self._with_verdict(super().sample_tokens(grammar_output))

    def _with_verdict(self, output: Any) -> Any:
        """`execute_model` gives no output if `sample_tokens` is to follow. The verdict goes with whichever does."""
        if output is None or self._read_verdict is None:
            return output
        return PendingCheckedOutput(output, self._read_verdict)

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
        findings = self.inspector.run(self._prepare(update, has_tokens))
        blocks_unverified = 0
        if self._trusts_loads:
            blocks_unverified = sum(load.count_blocks(groups[load.group].span) for load in update.loads)

        if findings is None:
            if has_tokens and groups:
                return None  # Attention ran on inputs that the guard did not see, so the scheduler must stop the step.
            return partial(
                Verdict, update.step, self.rank, blocks_checked=0, violations=[], blocks_unverified=blocks_unverified
            )

        batch = self.model_runner.attention_inputs.batch
        strays = stray_checkpoints(update, batch.req_ids, prefill_checkpoints(batch), groups)
        pending = PendingVerdict(
            update.step, self.rank, findings, list(groups), batch.req_ids, strays, blocks_unverified
        )
        return pending.read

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
            if self.options.checksums and not geometry.is_recurrent:
                layers[group] = list(layer_views(runner, group).values())
        num_blocks = kv_cache_config.num_blocks
        self.inspector = Inspector(groups, table_widths, num_blocks, runner.max_num_reqs, self.device, layers)
        self._follow_connector()

    def finish_start_up(self) -> None:
        self._follow_connector()  # An extensible cache has no connector until it has its size.
        super().finish_start_up()

    def _follow_connector(self) -> None:
        if not has_kv_transfer_group() or self.options.role != "both":  # A pool's connector verifies its own loads.
            return
        num_blocks = num_offloaded_blocks(get_kv_transfer_group(), self.model_runner.kv_cache_config)
        if num_blocks and self.inspector.pieces is not None:
            self._offloaded = OffloadedChecksums(self.inspector, num_blocks)
        self._trusts_loads = self._offloaded is None

    def describe_guard(self) -> str:
        """Its line of the start-up message."""
        text: str = self.options.guard
        if self.options.checksums:
            text += f", checksums with a scrub every {self.options.scrub_seconds:g} s"
        text += f", {self.inspector.records.nbytes / 2**20:.1f} MiB"
        if gaps := self._gaps():
            text += f"; it does not check {', or '.join(gaps)}"
        return text

    def _gaps(self) -> list[str]:
        gaps = []
        if not self.options.checksums:
            gaps.append("the bytes in a block")
        for index, group in enumerate(self.model_runner.kv_cache_config.kv_cache_groups):
            geometry = self.inspector.groups.get(index)
            if geometry is None:
                gaps.append(f"cache group {index} ({group.manager_cls.__name__})")
            elif geometry.is_recurrent:
                gaps.append(f"more than the owner of the states in cache group {index}")
            elif self.options.checksums and not all(map(has_checksums, group.kv_cache_specs.values())):
                gaps.append(f"the bytes of the compressed layers in cache group {index}")
        if self._trusts_loads:
            gaps.append("what the KV connector loads, which it counts as unverified")
        if self.vllm_config.speculative_config is not None:
            gaps.append("the drafter's own layers")
        return gaps
