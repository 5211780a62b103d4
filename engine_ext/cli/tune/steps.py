"""The time of an engine's steps, and whether one engine's kernels beat another's."""

import random
import statistics
import time
from typing import Any, NamedTuple

import torch
from vllm import SamplingParams
from vllm.v1.engine.llm_engine import LLMEngine

from engine_ext.cli.traffic import Traffic
from engine_ext.tuning.plan import Plan
from engine_ext.tuning.probe import probing

# Ratios of snug's time to the other kernel's. Anything between the two may be noise.
_FASTER = 0.98
_SLOWER = 1.05
_HEAD_START_MS = 10
_SETTLING_STEPS = 2  # With async scheduling, so many steps of an earlier batch may be in flight.


class Times(NamedTuple):
    prefill_ms: float  # A step of prefill, on the clock.
    device_ms: dict[int, float]  # A step of decode on the device alone, by batch.
    clock_ms: dict[int, float]  # The same step on the clock, which also counts what the host adds.

    def decode_ratio(self, other: "Times") -> float:
        return statistics.geometric_mean(self._decode_ratios(other))

    def _decode_ratios(self, other: "Times") -> list[float]:
        return [self.device_ms[batch] / other.device_ms[batch] for batch in self.device_ms]

    def beats(self, other: "Times") -> bool:
        """Whether this is faster in decode by more than noise, and nowhere slower by more than noise."""
        worst_ratio = max(*self._decode_ratios(other), self.prefill_ms / other.prefill_ms)
        return self.decode_ratio(other) < _FASTER and worst_ratio < _SLOWER

    def row(self) -> dict[str, float]:
        row = {"prefill": self.prefill_ms}
        for batch in self.device_ms:
            row[f"{batch}, device"] = self.device_ms[batch]
            row[f"{batch}, clock"] = self.clock_ms[batch]
        return row


def decode_batches(plan: Plan) -> list[int]:
    return [batch for batch in plan.batches if batch <= plan.typical.batch]


def answer_tokens(plan: Plan) -> int:
    """Enough that no request ends by itself."""
    return 2 * plan.typical.batch + len(decode_batches(plan)) * (2 * plan.steps + 8)


def limits_for(plan: Plan) -> dict[str, Any]:
    """The arguments that an engine needs for `time_steps`. Each of its steps of prefill is about one prompt."""
    return {
        "max_num_seqs": plan.typical.batch,
        "max_num_batched_tokens": plan.typical.context,
        "max_model_len": plan.typical.context + answer_tokens(plan),
        "enable_prefix_caching": False,
    }


def _synchronize(worker: Any) -> None:
    torch.cuda.synchronize()


def _clock_ms(traffic: Traffic, num_steps: int) -> float:
    """The mean time of the next steps."""
    traffic.engine.collective_rpc(_synchronize)
    started = time.perf_counter()
    traffic.step(num_steps)
    traffic.engine.collective_rpc(_synchronize)
    return 1e3 * (time.perf_counter() - started) / num_steps


def time_steps(engine: LLMEngine, plan: Plan) -> Times:
    """Prefills the largest batch, and then aborts requests to reach each smaller one."""
    largest_batch, context = plan.typical
    params = SamplingParams(max_tokens=answer_tokens(plan), ignore_eos=True, detokenize=False)
    vocabulary = range(engine.model_config.get_vocab_size())
    traffic = Traffic(engine)
    for request in range(largest_batch):
        traffic.add(str(request), random.Random(request).choices(vocabulary, k=context), params)
    prefill_steps_ms = []
    while len(traffic.outputs) < largest_batch:
        prefill_steps_ms.append(_clock_ms(traffic, 1))

    device_ms = {}
    clock_ms = {}
    for batch in reversed(decode_batches(plan)):
        engine.abort_request([str(request) for request in range(batch, largest_batch)])
        traffic.step(_SETTLING_STEPS)
        clock_ms[batch] = _clock_ms(traffic, plan.steps)
        with probing(engine, _HEAD_START_MS) as steps:
            traffic.step(plan.steps)
        if len(traffic.scheduler.running) != batch:
            raise ValueError(
                f"The cache does not hold {batch} requests of {context:,} tokens; give it more memory, or lower "
                "--max-num-seqs or --max-model-len."
            )
        device_ms[batch] = statistics.median(step.device_ms for step in steps)
    return Times(statistics.median(prefill_steps_ms), device_ms, clock_ms)
