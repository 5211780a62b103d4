"""The worker's half of the guard: one check for each step, after the forward pass and outside any CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig

from attention_backends.kernels.tags.reference import CLEAN, Step, decode
from engine_ext.guard.executor import PendingCheckedOutput
from engine_ext.guard.groups import guarded_groups
from engine_ext.guard.inspector import Inspector, self_test
from engine_ext.guard.messages import UPDATE_ATTRIBUTE, Verdict, Violation
from engine_ext.report import ReportingWorker
from engine_ext.subclasses import extend_instance
from quant_methods.options import read_options


class RecordingRunner:
    """Keeps the very tensors that attention is given."""

    attention_inputs: tuple[Any, tuple[torch.Tensor, ...], torch.Tensor] | None = None

    def prepare_attn(self, input_batch: Any) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
        block_tables, slot_mappings = super().prepare_attn(input_batch)  # type: ignore[misc]
        self.attention_inputs = input_batch, block_tables, slot_mappings
        return block_tables, slot_mappings


class GuardedWorker(ReportingWorker):
    _verdict: Callable[[], Verdict] | None = None

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        """Allocates before warm-up, so an extensible cache is sized around the guard, and outside sleep's pools.

        Such a cache only shrinks from this many pages, and the guard keeps no view of it.
        """
        super().initialize_from_config(kv_cache_config)
        runner = self.model_runner
        extend_instance(runner, "RecordingRunner")
        groups = guarded_groups(self.vllm_config, kv_cache_config, getattr(runner, "dcp_rank", 0))
        for geometry in set(groups.values()):
            self_test(geometry, self.device)
        widths = {group: runner.block_tables.input_block_tables[group].shape[1] for group in groups}
        self.inspector = Inspector(groups, widths, kv_cache_config.num_blocks, runner.max_num_reqs, self.device)

    def describe_guard(self) -> str:
        gaps = ["the bytes in a page"]
        for index, group in enumerate(self.model_runner.kv_cache_config.kv_cache_groups):
            if index not in self.inspector.groups:
                gaps.append(f"cache group {index} ({group.manager_cls.__name__})")
        if self.vllm_config.kv_transfer_config is not None:
            gaps.append("what the KV connector loads")
        if self.vllm_config.speculative_config is not None:
            gaps.append("the drafter's own writes")
        mode = read_options(self.vllm_config.additional_config).guard
        return f"{mode}, {self.inspector.nbytes / 2**20:.1f} MiB; it does not check {', or '.join(gaps)}"

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        runner = self.model_runner
        runner.attention_inputs = self._verdict = None
        output = super().execute_model(scheduler_output)
        if (update := getattr(scheduler_output, UPDATE_ATTRIBUTE, None)) is not None:
            self.inspector.apply(update, runner.req_states.req_id_to_index)
            # Now, because a drafter overwrites the buffers in `sample_tokens`.
            self._verdict = self._check(update.step, scheduler_output.total_num_scheduled_tokens)
        return self._with_verdict(output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        return self._with_verdict(super().sample_tokens(grammar_output))

    def _with_verdict(self, output: Any) -> Any:
        return output if output is None or self._verdict is None else PendingCheckedOutput(output, self._verdict)

    def _check(self, step: int, num_tokens: int) -> Callable[[], Verdict] | None:
        """Start the check, and return what reads its result. A step whose inputs were not seen gets no verdict."""
        runner, groups, rank = self.model_runner, list(self.inspector.groups), self.rank
        if not (num_tokens and groups):
            return lambda: Verdict(step, rank, [])
        if runner.attention_inputs is None:
            return None
        batch, block_tables, slot_mappings = runner.attention_inputs
        tokens = runner.req_states.all_token_ids
        shared = (
            batch.idx_mapping,
            batch.query_start_loc,
            batch.seq_lens,
            batch.input_ids,
            getattr(tokens, "gpu", tokens),
        )
        steps = {group: Step(*shared, block_tables[group], slot_mappings[group]) for group in groups}
        verdicts, request_ids = (
            self.inspector.inspect(steps, batch.num_reqs).to("cpu", non_blocking=True),
            batch.req_ids,
        )
        copied = torch.cuda.Event(blocking=True) if self.device.type == "cuda" else None
        if copied is not None:
            copied.record()

        def read() -> Verdict:
            if copied is not None:
                copied.synchronize()
            found, violations = verdicts.numpy(), []
            for i, request in zip(*(found[..., 0] != CLEAN).nonzero(), strict=True):
                code, start = found[i, request].tolist()
                position, rule, page = decode(code)
                violations.append(
                    Violation(request_ids[request], rank, rule.name.lower(), groups[i], page, position, start)
                )
            return Verdict(step, rank, violations)

        return read
