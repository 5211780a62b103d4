"""Where a step goes on the CPU: each kernel's time, and how fast it reads beside the memory's own speed."""

import argparse
import inspect
import json
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple
from unittest import mock

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # An engine in a process of its own gets huge pages by default.

import numba
import numpy as np
import torch
from vllm import LLM, SamplingParams

from attention_backends.kernels.gqa import cpu as gqa
from cpu_benchmark import MODEL, random_prompt
from quant_methods.kernels.linear import cpu as linear
from quant_methods.kernels.linear import cpu_amx, cpu_bf16, cpu_fp8, cpu_int4
from quant_methods.kernels.simd import launches
from quant_methods.kernels.simd import vectors as v

_PROMPT_LENGTH = 512
_NUM_RUNS = 3
_NUM_PROMPTS = 2  # In a run.
_DECODE_STEPS = 24  # Likewise.
_PROBE_FLOATS = 1 << 26  # That is 256 MiB, which no processor's cache holds.
_PREFETCH_FLOATS = 2048

Figures = dict[str, float]
Arguments = dict[str, Any]  # Those of one launch, by the names of the kernel's parameters.


def _weight_bytes(*names: str) -> Callable[[Arguments], float]:
    """For a product whose weights are the named arguments. It reads only those of the experts that have rows."""

    def bytes_read(arguments: Arguments) -> float:
        share_in_use = (np.diff(arguments["row_starts"]) > 0).mean()
        return share_in_use * sum(arguments[name].nbytes for name in names)

    return bytes_read


def _cache_bytes(arguments: Arguments) -> float:
    layout = gqa.Layout(*arguments["layout_fields"])
    num_positions = int(arguments["seq_lens"].sum())
    return num_positions * layout.kv_heads * layout.slot_size * arguments["cache"].itemsize


class LargeKernel(NamedTuple):
    kind: str  # Its row in the report.
    bytes_read: Callable[[Arguments], float]


# All other kernels count as "small kernels".
_LARGE_KERNELS = {
    cpu_int4._products: LargeKernel("experts", _weight_bytes("packed", "scales")),
    cpu_amx._int4_products: LargeKernel("experts", _weight_bytes("packed", "scales")),
    linear._products: LargeKernel("dense", _weight_bytes("weight")),
    cpu_bf16._products: LargeKernel("dense", _weight_bytes("weight")),
    cpu_amx._bf16_products: LargeKernel("dense", _weight_bytes("weight")),
    cpu_fp8._products: LargeKernel("dense", _weight_bytes("codes", "scales")),
    gqa._attend: LargeKernel("attention", _cache_bytes),
}


@v.threaded
def _sum_parts(memory: v.Array, out: v.Array) -> None:
    """out[i] = the sum of the i-th of len(out) equal parts of memory. It is a plain read, with a thread to a part."""
    part_size = len(memory) // len(out)
    for part in numba.prange(len(out)):
        total = v.wide_zeros(v.ONE, v.ONE)
        for offset in range(part * part_size, (part + 1) * part_size, v.WIDE):
            v.prefetch(memory, offset + _PREFETCH_FLOATS, v.ONE)
            total += v.wide_load(memory, offset, v.ONE)
        out[part] = v.sums(total)[0]


def _seconds_of(function: Callable[..., object], *arguments: Any) -> float:
    started = perf_counter()
    function(*arguments)
    return perf_counter() - started


class Meter:
    """Adds up the time of the kernels and the bytes that they read, by kind."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.bytes: dict[str, float] = defaultdict(float)
        self.own_seconds = 0.0  # The time spent counting bytes, which is taken out of the step's.
        self.probe = torch.ones(_PROBE_FLOATS).numpy()

    def metered_call(self, kernel: Any, *arguments: Any) -> Callable[[], None]:
        """It takes the place of `partial` in `launch`, so a recorded step replays the metering too."""
        large = _LARGE_KERNELS.get(kernel)

        def call() -> None:
            if large is None:
                self.seconds["small kernels"] += _seconds_of(kernel, *arguments)
            else:
                self.seconds[large.kind] += _seconds_of(kernel, *arguments)
                self.own_seconds += _seconds_of(self._count_bytes, large, kernel, arguments)

        return call

    def _count_bytes(self, large: LargeKernel, kernel: Any, arguments: tuple[Any, ...]) -> None:
        by_name = inspect.signature(kernel.py_func).bind(*arguments).arguments
        self.bytes[large.kind] += large.bytes_read(by_name)

    def _memory_speed(self) -> float:
        """In bytes a second."""
        return self.probe.nbytes / _seconds_of(_sum_parts, self.probe, np.empty(torch.get_num_threads()))

    def _run(self, step: Callable[[], object], num_steps: int) -> Figures:
        """The mean of one step. The memory's speed drifts, so it is measured after each."""
        self.seconds.clear()
        self.bytes.clear()
        self.own_seconds = 0.0
        total_seconds = 0.0
        memory_speeds = []
        for _ in range(num_steps):
            total_seconds += _seconds_of(step)
            memory_speeds.append(self._memory_speed())
        total_seconds -= self.own_seconds
        memory_speed = statistics.median(memory_speeds)

        figures = {
            "step, ms": 1e3 * total_seconds / num_steps,
            "read, MB": sum(self.bytes.values()) / num_steps / 1e6,
            "memory, GB/s": memory_speed / 1e9,
            "the rest, ms": 1e3 * (total_seconds - sum(self.seconds.values())) / num_steps,
        }
        for kind, seconds in self.seconds.items():
            figures[f"{kind}, ms"] = 1e3 * seconds / num_steps
            if kind in self.bytes:
                figures[f"{kind}, share of memory"] = self.bytes[kind] / seconds / memory_speed
        return figures

    def measure(self, step: Callable[[], object], num_steps: int) -> Figures:
        """The median of each figure, over a few runs of so many steps."""
        runs = [self._run(step, num_steps) for _ in range(_NUM_RUNS)]
        return {name: round(statistics.median(run[name] for run in runs), 2) for name in runs[0]}


def profile_prefill(llm: LLM, meter: Meter) -> Figures:
    params = SamplingParams(temperature=0, max_tokens=1)

    def prefill() -> None:
        llm.generate(random_prompt(llm, _PROMPT_LENGTH), params, use_tqdm=False)

    return meter.measure(prefill, _NUM_PROMPTS)


def profile_decode(llm: LLM, meter: Meter, num_requests: int, context: int) -> Figures:
    engine = llm.llm_engine
    # The first request already decodes while the others prefill, and it must not end before the last step.
    params = SamplingParams(temperature=0, max_tokens=_NUM_RUNS * _DECODE_STEPS + 8 + num_requests, ignore_eos=True)
    request_ids = [engine.add_request(str(name), random_prompt(llm, context), params) for name in range(num_requests)]
    while len(engine.step()) < num_requests:
        if engine.get_num_unfinished_requests() < num_requests:
            sys.exit(f"The engine cannot run {num_requests} requests of {context} tokens at once; ask for fewer.")
    for _ in range(2):  # The first steps of a batch size record its graph.
        engine.step()
    figures = meter.measure(engine.step, _DECODE_STEPS)
    engine.abort_request(request_ids, internal=True)
    return figures


def decode_shape(text: str) -> tuple[int, int]:
    num_requests, context = text.split("x")
    return int(num_requests), int(context)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    default_shapes = [(1, 512), (1, 5120), (8, 512), (80, 512)]
    parser.add_argument("--decode", type=decode_shape, nargs="*", default=default_shapes, help="REQUESTSxCONTEXT")
    args = parser.parse_args()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The kernels must run in this process.
    llm = LLM(args.model, quantization="snug")
    meter = Meter()
    with mock.patch.object(launches, "partial", meter.metered_call):
        results = {f"Prefill of {_PROMPT_LENGTH}": profile_prefill(llm, meter)}
        for num_requests, context in args.decode:
            results[f"{num_requests}x{context}"] = profile_decode(llm, meter, num_requests, context)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
