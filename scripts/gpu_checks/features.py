"""What each feature does to the time of a step, and which of vLLM's kernels snug's have beaten."""

import statistics
import time
from typing import Any, NamedTuple

import torch
from vllm import SamplingParams

from gpu_checks.plan import Plan
from gpu_checks.probe import probing
from gpu_checks.report import Report

from rig.engines import TINY, Traffic, start
from rig.models.checkpoints import random_tokens

OURS = {"expert_kernels": "snug", "attention_kernels": "snug"}
_SETTINGS: dict[str, tuple[dict[str, str] | None, dict[str, Any]]] = {
    "snug": (OURS, {}),
    "guard off": (OURS | {"guard": "off"}, {}),
    "vLLM's INT4 kernel": (OURS | {"expert_kernels": "stock"}, {}),
    "vLLM's FP8 attention": (OURS | {"attention_kernels": "stock"}, {}),
    "BF16 experts": ({"experts": "keep", "attention_kernels": "snug"}, {}),
    "BF16 cache": (OURS | {"attention_kernels": "stock"}, {"kv_cache_dtype": "bfloat16"}),
    "without snug": (None, {"quantization": None}),
}


class Times(NamedTuple):
    experts: str | None  # The kernels that ran.
    attention: str
    prefill: float  # Milliseconds on the clock in a step of prefill.
    device: dict[int, float]  # Milliseconds in a step of decode, by batch.
    clock: dict[int, float]


def _kernels(model: Any) -> tuple[str | None, str]:
    names = (getattr(getattr(layer, "quant_method", None), "kernel_name", None) for layer in model.modules())
    backend = next(layer.attn_backend for layer in model.modules() if hasattr(layer, "get_attn_backend"))
    return next(filter(None, names), None), backend.__name__


def _clock_ms(traffic: Any, steps: int) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    traffic.step(steps)
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - started)


def _times(plan: Plan, checkpoint: str, options: dict[str, str] | None, arguments: dict[str, Any]) -> Times:
    largest, context = plan.typical
    batches = [batch for batch in reversed(plan.batches) if batch <= largest]
    answer = 2 * largest + len(batches) * (2 * plan.steps + 8)  # Long enough for none to end.
    limits = {"max_num_seqs": largest, "max_num_batched_tokens": context, "max_model_len": context + answer}
    limits |= {"kv_cache_memory_bytes": plan.pool_bytes, "enable_prefix_caching": False}
    with start(checkpoint, options, TINY | limits, **arguments) as llm:
        traffic, params = Traffic(llm), SamplingParams(max_tokens=answer, ignore_eos=True, detokenize=False)
        for request in range(largest):
            traffic.add(str(request), random_tokens(request, context), params)
        prefill = []
        while len(traffic.outputs) < largest:
            prefill.append(_clock_ms(traffic, 1))
        ((experts, attention),) = llm.apply_model(_kernels)
        times = Times(experts, attention, statistics.median(prefill), {}, {})
        for batch in batches:
            traffic.engine.abort_request([str(request) for request in range(batch, largest)])
            traffic.step(2)
            times.clock[batch] = _clock_ms(traffic, plan.steps) / plan.steps
            with probing(llm, 10) as steps:
                traffic.step(plan.steps)
            assert len(traffic.scheduler.running) == batch
            times.device[batch] = statistics.median(step.device_ms() for step in steps)
        return times


def beats(ours: Times, theirs: Times) -> bool:
    """Faster in decode by more than noise, and nowhere slower by more than that."""
    ratios = [ours.device[batch] / theirs.device[batch] for batch in ours.device]
    return statistics.geometric_mean(ratios) < 0.98 and max(*ratios, ours.prefill / theirs.prefill) < 1.05


def measure(report: Report, plan: Plan, name: str, checkpoint: str) -> None:
    found, model = {}, plan.models[name]
    for setting, arguments in _SETTINGS.items():
        with report.attempt(f"{name}: timing {setting}"):
            found[setting] = times = _times(plan, checkpoint, *arguments)
            row = {"setting": setting, "experts": times.experts or "BF16", "attention": times.attention}
            decode = {f"{n}, {kind}": getattr(times, kind)[n] for n in times.device for kind in ("device", "clock")}
            report.add(f"{name}: milliseconds in a step, by batch", row | {"prefill": times.prefill} | decode)
    for setting, part in (("vLLM's INT4 kernel", "experts"), ("vLLM's FP8 attention", "attention")):
        if {"snug", setting} <= found.keys():
            shape, theirs = getattr(model, part).name, getattr(found[setting], part)
            won = beats(found["snug"], found[setting])
            report.add("Wins", {"model": name, "shape": shape, "against": theirs, "won": won})
