"""The worker's half of the guard: one check for each step, after the forward pass and outside any CUDA graph."""

import ctypes
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig

from attention_backends.guard.tags.reference import CLEAN, Rule, Step, decode
from engine_ext.extend.releases import prefill_checkpoints
from engine_ext.extend.subclasses import extend_instance
from engine_ext.guard.executor import PendingCheckedOutput
from engine_ext.guard.groups import guarded_groups
from engine_ext.guard.messages import UPDATE_ATTRIBUTE, Update, Verdict, Violation
from engine_ext.guard.worker.checkpoints import Stray, stray_checkpoints
from engine_ext.guard.worker.inspector import Inspection, Inspector
from engine_ext.guard.worker.layers import has_checksums, layer_views
from engine_ext.guard.worker.offload import OffloadedChecksums, offloaded_blocks
from engine_ext.guard.worker.runner import RecordingRunner
from engine_ext.guard.worker.self_test import self_test
from engine_ext.loading.report import ReportingWorker

_CLEAN_BYTES = array("q", [CLEAN]).tobytes()


class GuardedWorker(ReportingWorker):
    _verdict: Callable[[], Verdict] | None = None
    _inspection: Inspection | None = None
    _offloaded: OffloadedChecksums | None = None
    _trusts_loads = False

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        """Allocates before warm-up, so an extensible cache is sized around the guard, and outside sleep's pools.

        Such a cache only shrinks from this many blocks. Its addresses stay, as CUDA graphs need them to.
        """
        super().initialize_from_config(kv_cache_config)
        runner, checksums = self.model_runner, self.options.checksums
        extend_instance(runner, RecordingRunner)
        groups = guarded_groups(self.vllm_config, kv_cache_config, getattr(runner, "dcp_rank", 0))
        for geometry in set(groups.values()):
            self_test(geometry, self.device, checksums)
        widths = {group: runner.block_tables.input_block_tables[group].shape[1] for group in groups}
        sealed = [group for group, geometry in groups.items() if checksums and not geometry.states]
        layers = {group: list(layer_views(runner, group).values()) for group in sealed}
        self.inspector = Inspector(groups, widths, kv_cache_config.num_blocks, runner.max_num_reqs, self.device, layers)
        self._follow_connector()

    def finish_start_up(self) -> None:
        self._follow_connector()
        super().finish_start_up()

    def _follow_connector(self) -> None:
        """An extensible cache has no connector until it has its size. A pool's verifies its own loads."""
        if has_kv_transfer_group() and self.options.role == "both":
            blocks = offloaded_blocks(get_kv_transfer_group(), self.model_runner.kv_cache_config)
            if blocks and self.inspector.pieces is not None:
                self._offloaded = OffloadedChecksums(self.inspector, blocks)
            self._trusts_loads = self._offloaded is None

    def describe_guard(self) -> str:
        options, gaps = self.options, []
        if not options.checksums:
            gaps.append("the bytes in a block")
        for index, group in enumerate(self.model_runner.kv_cache_config.kv_cache_groups):
            if (geometry := self.inspector.groups.get(index)) is None:
                gaps.append(f"cache group {index} ({group.manager_cls.__name__})")
            elif geometry.states:
                gaps.append(f"more than the owner of the states in cache group {index}")
            elif options.checksums and not all(map(has_checksums, group.kv_cache_specs.values())):
                gaps.append(f"the bytes of the compressed layers in cache group {index}")
        if self._trusts_loads:
            gaps.append("what the KV connector loads, which it counts as unverified")
        if self.vllm_config.speculative_config is not None:
            gaps.append("the drafter's own layers")
        scrub = f", checksums with a scrub every {options.scrub_seconds:g} s" if options.checksums else ""
        unchecked = f"; it does not check {', or '.join(gaps)}" if gaps else ""
        return f"{options.guard}{scrub}, {self.inspector.nbytes / 2**20:.1f} MiB{unchecked}"

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        runner, update = self.model_runner, getattr(scheduler_output, UPDATE_ATTRIBUTE, None)
        runner.attention_inputs = self._inspection = self._verdict = None
        # A GPU's forward pass hides the host's work. A CPU's empties the caches, so there torch's part comes first.
        if update is not None and self.device.type == "cpu":
            runner.before_forward = partial(self._prepare, update, scheduler_output.total_num_scheduled_tokens)
        try:
            output = super().execute_model(scheduler_output)
        finally:
            runner.before_forward = None
        if update is not None:
            # Now, because a drafter overwrites the buffers in `sample_tokens`.
            self._verdict = self._check(update, scheduler_output.total_num_scheduled_tokens)
            if self._offloaded is not None:
                self._offloaded.follow(scheduler_output.kv_connector_metadata, update.loads)
        return output if output is None else self._with_verdict(output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        return self._with_verdict(super().sample_tokens(grammar_output))

    def _with_verdict(self, output: Any) -> Any:
        return output if output is None or self._verdict is None else PendingCheckedOutput(output, self._verdict)

    def _prepare(self, update: Update, num_tokens: int) -> Inspection:
        runner, inspector, steps = self.model_runner, self.inspector, {}
        if num_tokens and runner.attention_inputs is not None:
            batch, block_tables, slot_mappings = runner.attention_inputs
            tokens = getattr(runner.req_states.all_token_ids, "gpu", runner.req_states.all_token_ids)
            shared = batch.idx_mapping, batch.query_start_loc, batch.seq_lens, batch.input_ids, tokens
            steps = {group: Step(*shared, block_tables[group], slot_mappings[group]) for group in inspector.groups}
        self._inspection = inspector.prepare(update, runner.req_states.req_id_to_index, steps)
        return self._inspection

    def _check(self, update: Update, num_tokens: int) -> Callable[[], Verdict] | None:
        """Start the check, and return what reads its result. A step whose inputs were not seen gets no verdict."""
        inspector, verdicts = self.inspector, (self._inspection or self._prepare(update, num_tokens))()
        loads = update.loads if self._trusts_loads else ()
        trusted = sum(load.count_blocks(inspector.groups[load.group].span) for load in loads) if loads else 0
        if verdicts is None:
            return None if num_tokens and inspector.groups else partial(Verdict, update.step, self.rank, 0, [], trusted)
        copied = None
        if verdicts.is_cuda:
            verdicts, copied = verdicts.to("cpu", non_blocking=True), torch.cuda.Event(blocking=True)
            copied.record()
        batch = self.model_runner.attention_inputs[0]
        strays = stray_checkpoints(update, batch.req_ids, prefill_checkpoints(batch), inspector.groups)
        return partial(self._read, update.step, batch.req_ids, verdicts, copied, trusted, strays)

    def _read(
        self, step: int, request_ids: list[str], verdicts: torch.Tensor, copied: Any, trusted: int, strays: list[Stray]
    ) -> Verdict:
        if copied is not None:
            copied.synchronize()
        # Read as plain bytes: after a step's other work, each call into numpy or torch costs more than all of this.
        found, violations = array("q", ctypes.string_at(verdicts.data_ptr(), verdicts.nbytes)), []
        codes = found[::3]
        for i in range(len(codes)) if codes.tobytes() != _CLEAN_BYTES * len(codes) else ():
            if (code := codes[i]) == CLEAN:
                continue
            start = found[3 * i + 1]
            (position, rule, block), (nth, request) = decode(code), divmod(i, len(request_ids))
            group = list(self.inspector.groups)[nth]
            if rule == Rule.CHECKSUM:  # The bytes may have changed many steps ago.
                start = min(position, start)
            violations.append(
                Violation(request_ids[request], self.rank, rule.name.lower(), group, block, position, start)
            )
        for row, group, block in strays:
            start = found[3 * row + 1]
            rule_name = Rule.OWNER.name.lower()
            violations.append(Violation(request_ids[row], self.rank, rule_name, group, block, start, start))
        return Verdict(step, self.rank, sum(found[2::3]), violations, trusted)
