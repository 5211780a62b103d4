"""What each feature does to the time of a step, and which of vLLM's kernels snug's have beaten."""

import statistics
import time
from typing import Any, NamedTuple

import torch
from vllm import SamplingParams
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe import RoutedExperts

from gpu_checks.plan import Plan
from gpu_checks.probe import probing
from gpu_checks.report import WINS, Report
from quant_methods.experts.int4 import Int4Experts

from rig.engines import TINY, Traffic, start
from rig.models.checkpoints import random_tokens

SNUG_KERNELS = {"expert_kernels": "snug", "attention_kernels": "snug"}
INT4_CACHE = {"kv_cache_dtype": "snug_int4", "block_size": None}

# Ratios of snug's time to the other kernel's. Anything between the two may be noise.
_FASTER = 0.98
_SLOWER = 1.05


class Setting(NamedTuple):
    options: dict[str, str] | None  # The `snug` key of --additional-config.
    arguments: dict[str, Any]  # Other arguments of the engine.


_SNUG = "snug"
_STOCK_EXPERTS = "vLLM's INT4 kernel"
_STOCK_ATTENTION = "vLLM's FP8 attention"
_SETTINGS = {
    _SNUG: Setting(SNUG_KERNELS, {}),
    "guard off": Setting(SNUG_KERNELS | {"guard": "off"}, {}),
    _STOCK_EXPERTS: Setting(SNUG_KERNELS | {"expert_kernels": "stock"}, {}),
    _STOCK_ATTENTION: Setting(SNUG_KERNELS | {"attention_kernels": "stock"}, {}),
    "4-bit cache": Setting(SNUG_KERNELS, INT4_CACHE),
    "BF16 experts": Setting({"experts": "keep", "attention_kernels": "snug"}, {}),
    "BF16 cache": Setting(SNUG_KERNELS | {"attention_kernels": "stock"}, {"kv_cache_dtype": "bfloat16"}),
    "without snug": Setting(None, {"quantization": None}),
}


class Times(NamedTuple):
    """One engine's steps, and the kernels that ran them."""

    expert_kernel: str | None  # None if the experts are not INT4.
    attention_backend: str
    prefill_ms: float  # A step of prefill, on the clock.
    device_ms: dict[int, float]  # A step of decode on the device alone, by batch.
    clock_ms: dict[int, float]  # The same step on the clock, which also counts what the host adds.


def _expert_kernel(model: torch.nn.Module) -> str | None:
    for layer in model.modules():
        if isinstance(layer, RoutedExperts) and isinstance(layer.quant_method, Int4Experts):
            return layer.quant_method.kernel_name
    return None


def _attention_backend(model: torch.nn.Module) -> str:
    layer = next(layer for layer in model.modules() if isinstance(layer, AttentionLayerBase))
    return layer.get_attn_backend().__name__


def _clock_ms(traffic: Any, num_steps: int) -> float:
    """The mean time of the next steps."""
    torch.cuda.synchronize()
    started = time.perf_counter()
    traffic.step(num_steps)
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - started) / num_steps


def _time_engine(plan: Plan, checkpoint: str, setting: Setting) -> Times:
    """Prefills the largest batch, and then aborts requests to reach each smaller one."""
    largest_batch, context = plan.typical
    batches = [batch for batch in reversed(plan.batches) if batch <= largest_batch]
    max_tokens = 2 * largest_batch + len(batches) * (2 * plan.steps + 8)  # Enough that no request ends by itself.
    limits = TINY | {
        "max_num_seqs": largest_batch,
        "max_num_batched_tokens": context,
        "max_model_len": context + max_tokens,
        "kv_cache_memory_bytes": plan.cache_bytes,
        "enable_prefix_caching": False,
    }
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, detokenize=False)
    with start(checkpoint, setting.options, limits, **setting.arguments) as llm:
        (expert_kernel,) = llm.apply_model(_expert_kernel)
        (attention_backend,) = llm.apply_model(_attention_backend)
        traffic = Traffic(llm)
        for request in range(largest_batch):
            traffic.add(str(request), random_tokens(request, context), params)
        prefill_steps_ms = []
        while len(traffic.outputs) < largest_batch:
            prefill_steps_ms.append(_clock_ms(traffic, 1))

        device_ms = {}
        clock_ms = {}
        for batch in batches:
            traffic.engine.abort_request([str(request) for request in range(batch, largest_batch)])
            traffic.step(2)  # Steps of the larger batch may still be in flight.
            clock_ms[batch] = _clock_ms(traffic, plan.steps)
            with probing(llm, head_start_ms=10) as steps:
                traffic.step(plan.steps)
            assert len(traffic.scheduler.running) == batch
            device_ms[batch] = statistics.median(step.device_ms() for step in steps)
        return Times(expert_kernel, attention_backend, statistics.median(prefill_steps_ms), device_ms, clock_ms)


def _row_of(setting_name: str, times: Times) -> dict[str, Any]:
    row = {
        "setting": setting_name,
        "experts": times.expert_kernel or "BF16",
        "attention": times.attention_backend,
        "prefill": times.prefill_ms,
    }
    for batch in times.device_ms:
        row[f"{batch}, device"] = times.device_ms[batch]
        row[f"{batch}, clock"] = times.clock_ms[batch]
    return row


def beats(ours: Times, theirs: Times) -> bool:
    """Whether ours is faster in decode by more than noise, and nowhere slower by more than noise."""
    decode_ratios = [ours.device_ms[batch] / theirs.device_ms[batch] for batch in ours.device_ms]
    prefill_ratio = ours.prefill_ms / theirs.prefill_ms
    return statistics.geometric_mean(decode_ratios) < _FASTER and max(*decode_ratios, prefill_ratio) < _SLOWER


def measure(report: Report, plan: Plan, name: str, checkpoint: str) -> None:
    """Times the named model in each setting, and records where snug's kernels win."""
    times = {}
    for setting_name, setting in _SETTINGS.items():
        with report.attempt(f"{name}: timing {setting_name}"):
            times[setting_name] = _time_engine(plan, checkpoint, setting)
            report.add(f"{name}: milliseconds in a step, by batch", _row_of(setting_name, times[setting_name]))
    if _SNUG not in times:
        return

    def add_contest(shape: Any, rival: str | None, rival_times: Times) -> None:
        won = beats(times[_SNUG], rival_times)
        report.add(WINS, {"model": name, "shape": shape.name, "against": rival, "won": won})

    model = plan.models[name]
    if _STOCK_EXPERTS in times:
        add_contest(model.experts, times[_STOCK_EXPERTS].expert_kernel, times[_STOCK_EXPERTS])
    if _STOCK_ATTENTION in times:
        add_contest(model.attention, times[_STOCK_ATTENTION].attention_backend, times[_STOCK_ATTENTION])
