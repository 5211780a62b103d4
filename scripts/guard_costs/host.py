"""The guard's Python in a step of decode, for 256 long requests in vLLM's async engine core. No kernel runs."""

import statistics
from types import SimpleNamespace
from typing import Any

import torch
from vllm.v1.metrics.stats import PrefixCacheStats
from vllm.v1.outputs import ModelRunnerOutput

from attention_backends.guard.findings import CLEAN
from attention_backends.guard.records import Operands
from guard_costs.stopwatch import Stopwatch

from rig.simulation.engine import Engine, Setting
from rig.simulation.worker import Runner, SimulatedWorker

_REQUESTS = 256
_STEP_SECONDS = 0.02  # As the scrub sees them.


class _IdleWorker(SimulatedWorker):
    """Gives the guard a batch to look at, and every request a token."""

    def execute_model(self, scheduled: Any) -> None:
        runner = self.model_runner
        names = list(scheduled.num_scheduled_tokens)
        for request in scheduled.scheduled_new_reqs:
            runner.req_states.req_id_to_index[request.req_id] = self.free_rows.pop()
        rows = torch.zeros(len(names), dtype=torch.int64)
        batch = SimpleNamespace(req_ids=names, idx_mapping=rows, query_start_loc=rows, seq_lens=rows, input_ids=rows)
        batch.mamba_prefill_checkpoints = None
        runner.prepare_attn(batch)
        self.output = ModelRunnerOutput(req_ids=names, sampled_token_ids=[[0] for _ in names])


def _replace_kernels(worker: Any, watch: Stopwatch) -> None:
    """The guard's find every step clean, and their time counts apart. vLLM's leave its tables as they are."""
    idle = watch.timed("kernels", lambda *args: None)
    stamp = watch.timed(
        "kernels", lambda records, geometry, step, findings: findings.copy_(torch.tensor([CLEAN, 0, 0]))
    )
    worker.inspector.tag_kernels = SimpleNamespace(operands=Operands, stamp=stamp, check=idle)
    worker.inspector.checksum_kernels = SimpleNamespace(seal_or_verify=idle)
    tables = worker.model_runner.block_tables
    Runner.prepare_attn = lambda *args: (tables.input_block_tables, tables.slot_mappings)


def measure(context: int, block_size: int, steps: int) -> dict[str, Any]:
    answer = 2 * _REQUESTS + steps + 64
    longest = context + answer
    setting = Setting(
        asynchronous=True,
        scrub_steps=60,
        block_size=block_size,
        blocks=_REQUESTS * (longest // block_size + 2),
        longest=longest,
        requests=_REQUESTS,
        step_tokens=context + _REQUESTS,
    )
    with Engine(setting, _IdleWorker) as engine:
        watch = Stopwatch()
        overhead = watch.overhead()
        _replace_kernels(engine.worker, watch)
        engine.scheduler.collect_stats = True
        engine.manager.collect_stats = True
        engine.manager.prefix_cache_stats = PrefixCacheStats()

        # One is admitted in each step, so as many cross into a new block in every step.
        for number in range(_REQUESTS):
            engine.add([number] + [0] * (context - 1), answer)
            engine.core.step_fn()
        for _ in range(32):
            engine.core.step_fn()
        watch.attach(engine.scheduler, engine.worker)
        parts: dict[str, list[float]] = {"scheduler": [], "worker": [], "vLLM": []}
        for _ in range(steps):
            watch.reset()
            engine.steps += _STEP_SECONDS
            engine.core.step_fn()
            for part, times in parts.items():
                times.append(1e6 * (watch.seconds[part] - watch.calls[part] * overhead))
        assert len(engine.scheduler.running) == _REQUESTS
        assert not engine.scheduler.reported
    both = [sum(pair) for pair in zip(parts["scheduler"], parts["worker"], strict=True)]
    parts["guard"] = both
    result: dict[str, Any] = {f"{part}, µs": round(statistics.mean(times), 1) for part, times in parts.items()}
    lower, _, upper = statistics.quantiles(both)
    result["guard, quartiles"] = [round(lower, 1), round(upper, 1)]
    return result
