"""The guard's Python in a step of decode, for 256 long requests on 8 ranks in vLLM's engine core. No kernel runs."""

import pickle
import statistics
from types import SimpleNamespace
from typing import Any

import torch
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.v1.executor.multiproc_executor import WorkerProc
from vllm.v1.metrics.stats import PrefixCacheStats
from vllm.v1.outputs import ModelRunnerOutput

from attention_backends.guard.findings import CLEAN
from attention_backends.guard.records import Operands
from engine_ext.guard.executor import _VerdictAggregator
from engine_ext.guard.messages import update_of
from guard_costs.stopwatch import Stopwatch

from rig.simulation.engine import Engine, Setting
from rig.simulation.worker import Runner, SimulatedWorker

_REQUESTS = 256
_RANKS = 8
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
    checksum_kernels = SimpleNamespace(record=idle, verify=idle, check_sentinels=idle)
    worker.inspector.checksum_kernels = worker.inspector.block_worker.kernels = checksum_kernels
    tables = worker.model_runner.block_tables
    Runner.prepare_attn = lambda *args: (tables.input_block_tables, tables.slot_mappings)


def _add_ranks(scheduler: Any, watch: Stopwatch) -> None:
    """The other ranks reply through vLLM's own queues, as a worker process does. They do the same work side by side.

    So the time of one rank's reply counts, and of the engine reading all. So does the update's way to a worker.
    """
    writers = [MessageQueue(n_reader=1, n_local_reader=1, max_chunk_bytes=4096) for _ in range(1, _RANKS)]
    readers = [MessageQueue.create_from_handle(writer.export_handle(), 0) for writer in writers]
    for queue in writers + readers:
        queue.wait_until_ready()
    scheduler._ranks = set(range(_RANKS))
    stock = scheduler.update_from_output

    def exchange(scheduled: Any, output: Any, first_reply: Any) -> None:
        pickle.loads(pickle.dumps(update_of(scheduled)))
        writers[0].enqueue(first_reply)
        _VerdictAggregator(None).aggregate([output, *(reader.dequeue()[2] for reader in readers)])

    timed_exchange = watch.timed("messages", exchange)

    def update_from_output(scheduled: Any, output: Any) -> Any:
        (verdict,) = output.verdicts
        replies = [(0, WorkerProc.ResponseStatus.SUCCESS, verdict._replace(rank=rank)) for rank in range(1, _RANKS)]
        for writer, reply in zip(writers[1:], replies[1:], strict=True):
            writer.enqueue(reply)
        timed_exchange(scheduled, output, replies[0])
        return stock(scheduled, output)

    scheduler.update_from_output = update_from_output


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
        _add_ranks(engine.scheduler, watch)
        parts: dict[str, list[float]] = {"scheduler": [], "worker": [], "messages": [], "vLLM": []}
        for _ in range(steps):
            watch.reset()
            engine.steps += _STEP_SECONDS
            engine.core.step_fn()
            for part, times in parts.items():
                times.append(1e6 * (watch.seconds[part] - watch.calls[part] * overhead))
        assert len(engine.scheduler.running) == _REQUESTS
        assert not engine.scheduler.reported
    parts["guard"] = list(map(sum, zip(parts["scheduler"], parts["worker"], parts["messages"], strict=True)))
    result: dict[str, Any] = {f"{part}, µs": round(statistics.mean(times), 1) for part, times in parts.items()}
    lower, _, upper = statistics.quantiles(parts["guard"])
    result["guard, quartiles"] = [round(lower, 1), round(upper, 1)]
    return result
