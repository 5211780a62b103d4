"""What each feature does to the time of a step, and which of vLLM's kernels snug's have beaten."""

from typing import Any, NamedTuple

from engine_ext.cli.tune.steps import Times, limits_for, time_steps
from engine_ext.loading.kernels_in_use import Kernels, kernels_of
from gpu_checks.plan import Suite
from gpu_checks.report import WINS, GpuReport

from rig.engines import TINY, start

SNUG_KERNELS = {"expert_kernels": "snug", "attention_kernels": "snug"}
INT4_CACHE = {"kv_cache_dtype": "snug_int4", "block_size": None}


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


def _time_engine(plan: Suite, checkpoint: str, setting: Setting) -> tuple[Kernels, Times]:
    limits = TINY | limits_for(plan) | {"kv_cache_memory_bytes": plan.cache_bytes}
    with start(checkpoint, setting.options, limits, **setting.arguments) as llm:
        (kernels,) = llm.apply_model(kernels_of)
        return kernels, time_steps(llm.llm_engine, plan)


def measure(report: GpuReport, plan: Suite, name: str, checkpoint: str) -> None:
    """Times the named model in each setting, and records where snug's kernels win."""
    times = {}
    kernels = {}
    for setting_name, setting in _SETTINGS.items():
        with report.attempt(f"{name}: timing {setting_name}"):
            kernels[setting_name], times[setting_name] = _time_engine(plan, checkpoint, setting)
            row = {"setting": setting_name, **kernels[setting_name].row(), **times[setting_name].row()}
            report.add(f"{name}: milliseconds in a step, by batch", row)
    if _SNUG not in times:
        return

    def add_contest(shape: Any, rival: str, rival_times: Times) -> None:
        won = times[_SNUG].beats(rival_times)
        report.add(WINS, {"model": name, "shape": shape.name, "against": rival, "won": won})

    model = plan.models[name]
    if _STOCK_EXPERTS in times:
        add_contest(model.experts, kernels[_STOCK_EXPERTS].experts[0], times[_STOCK_EXPERTS])
    if _STOCK_ATTENTION in times:
        add_contest(model.attention, kernels[_STOCK_ATTENTION].attention[0], times[_STOCK_ATTENTION])
