"""Where a step goes on the CPU: each kernel's time, and how fast it reads beside the memory's own speed."""

import argparse
import os
import statistics
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import numba
import numpy as np
import torch
from vllm import LLM, SamplingParams

from cpu_benchmark import random_prompt
from quant_methods.kernels.simd import launches
from quant_methods.kernels.simd import vectors as v

_STEPS, _PROMPTS = 24, 4
_KERNELS = {"cpu_int4._products": "experts", "cpu_bf16._products": "dense", "cpu._products": "dense"}
_KERNELS |= {"cpu_fp8._products": "dense", "cpu._attend": "attention"}
_KERNELS |= {"cpu_amx._int4_products": "experts", "cpu_amx._bf16_products": "dense"}


@v.threaded
def _read(memory: v.Array, out: v.Array) -> None:
    size = len(memory) // len(out)
    for part in numba.prange(len(out)):
        total = v.wide_zeros(v.ONE, v.ONE)
        for at in range(part * size, (part + 1) * size, v.WIDE):
            v.prefetch(memory, at + 2048, v.ONE)
            total += v.wide_load(memory, at, v.ONE)
        out[part] = v.sums(total)[0]


def _seconds(call: Callable[[], object]) -> float:
    started = perf_counter()
    call()
    return perf_counter() - started


def _bytes_read(kind: str, arguments: tuple[Any, ...]) -> float:
    if kind == "attention":
        _, cache, (_, heads, _, row, *_), _, lengths, *_ = arguments
        return int(lengths.sum()) * heads * row * cache.itemsize
    weights = sum(part.nbytes for part in arguments[3:5] if isinstance(part, np.ndarray))
    return weights * np.diff(arguments[2]).astype(bool).mean()


class Meter:
    """Its calls take the place of `launch`'s, so they are in the graphs too."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()

    def call(self, kernel: Any, *arguments: Any) -> Callable[[], None]:
        kind = _KERNELS.get(f"{kernel.__module__.rpartition('.')[2]}.{kernel.__name__}")

        def run() -> None:
            self.seconds[kind or "small kernels"] += _seconds(partial(kernel, *arguments))  # type: ignore[assignment]
            if kind:
                self.seconds["meter"] += _seconds(lambda: self.bytes.update({kind: _bytes_read(kind, arguments)}))  # type: ignore[assignment]

        return run

    def report(self, title: str, step: Callable[[], object], steps: int, memory: v.Array) -> None:
        self.seconds.clear()
        self.bytes.clear()
        total, speeds = 0.0, []
        for _ in range(steps):
            total += _seconds(step)
            speeds.append(memory.nbytes / _seconds(partial(_read, memory, np.empty(torch.get_num_threads()))))
        total -= self.seconds.pop("meter")
        speed, read = statistics.median(speeds), self.bytes.total() / steps
        print(f"{title}: {1e3 * total / steps:.1f} ms and {read / 1e6:.0f} MB; memory gives {speed / 1e9:.1f} GB/s")
        for kind, seconds in [*self.seconds.most_common(), ("the rest", total - self.seconds.total())]:
            share = f", at {self.bytes[kind] / seconds / speed:.0%} of that" if kind in self.bytes else ""
            print(f"  {kind:14}{1e3 * seconds / steps:7.1f} ms{share}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--decode", nargs="*", default=["1x512", "1x5120", "8x512", "80x512"], help="REQUESTSxCONTEXT")
    args = parser.parse_args()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    llm, meter, memory = LLM(args.model, quantization="snug"), Meter(), torch.ones(1 << 26).numpy()
    launches.partial = meter.call  # type: ignore[assignment, misc]
    engine, once = llm.llm_engine, SamplingParams(temperature=0, max_tokens=1)
    generate = partial(llm.generate, use_tqdm=False)
    meter.report("Prefill of 512", lambda: generate(random_prompt(llm, 512), once), _PROMPTS, memory)
    for requests, context in (map(int, shape.split("x")) for shape in args.decode):
        params = SamplingParams(temperature=0, max_tokens=_STEPS + 8 + requests, ignore_eos=True)
        names = [engine.add_request(str(name), random_prompt(llm, context), params) for name in range(requests)]
        while len(engine.step()) < requests:
            if engine.get_num_unfinished_requests() < requests:
                sys.exit(f"The engine cannot run {requests} requests of {context} tokens at once; ask for fewer.")
        engine.step()
        engine.step()
        meter.report(f"Decode of {requests} at {context}", engine.step, _STEPS, memory)
        engine.abort_request(names, internal=True)


if __name__ == "__main__":
    main()
