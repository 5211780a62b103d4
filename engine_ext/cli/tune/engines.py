"""An engine with the user's settings, but with random weights and a few layers, so that it starts in seconds."""

import functools
import os
from dataclasses import replace
from typing import Any, NamedTuple

from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.v1.engine.llm_engine import LLMEngine

from engine_ext.cli.flags import parse_flags
from engine_ext.cli.tune.steps import Times, answer_tokens, decode_batches, limits_for, time_steps
from engine_ext.cli.tune.subjects import Subject, find_subjects
from engine_ext.loading.kernels_in_use import Kernels, kernels_of
from engine_ext.loading.tuned import TRIAL_KEY
from engine_ext.tuning.plan import Load, Plan
from quant_methods.formats import INT4_CACHE
from quant_methods.kernels.tuning.tiles import Table
from quant_methods.options import NAME, given_options, read_options

# An engine's own limits may lower each of these.
_DECODE_BATCHES = (1, 8, 32, 64)
_LARGE_BATCH = 256
_PREFILL_TOKENS = 4096
_TYPICAL_CONTEXT = 8 << 10
_LONG_CONTEXT = 128 << 10
_CACHE_BYTES = 3 << 30
_STEPS = 24

_CONTEXT_MULTIPLE = 16  # A bench's contexts are whole blocks.
_KEPT_OPTIONS = ("experts", "group_size", "avoid_kernels")  # The others bear on no kernel's shape or rival.


class Trial(NamedTuple):
    """One engine."""

    kernels: Kernels
    times: Times
    subjects: list[Subject]
    untuned: list[str]


class Settings(NamedTuple):
    arguments: EngineArgs
    plan: Plan
    has_int4_cache: bool
    architecture: str


def settings_of(model: str, flags: list[str], num_layers: int) -> Settings:
    arguments = parse_flags("snug tune", model, flags)
    read_options(arguments.additional_config)
    _require_tunable(arguments)
    has_int4_cache = arguments.kv_cache_dtype == INT4_CACHE
    if has_int4_cache:  # It needs real weights. Its kernel has no rival, so no engine need run on it.
        arguments.kv_cache_dtype = "auto"
        arguments.block_size = None
    arguments.quantization = NAME
    arguments.load_format = "dummy"
    arguments.model_loader_extra_config = {}
    arguments.skip_tokenizer_init = True
    arguments.language_model_only = True
    arguments.speculative_config = None
    # A stage or a data parallel rank has the same shapes as the whole.
    arguments.pipeline_parallel_size = 1
    arguments.data_parallel_size = 1
    arguments.data_parallel_size_local = None

    model_config = arguments.create_model_config()
    arguments.hf_overrides = _with_fewer_layers(arguments.hf_overrides, model_config, num_layers)
    plan = _plan_for(arguments, model_config.max_model_len)
    vars(arguments).update(limits_for(plan))
    if not arguments.enforce_eager:
        arguments.cudagraph_capture_sizes = decode_batches(plan)
        arguments.max_cudagraph_capture_size = None
        arguments.compilation_config.cudagraph_capture_sizes = None
        arguments.compilation_config.max_cudagraph_capture_size = None
    return Settings(arguments, plan, has_int4_cache, model_config.architecture)


def _require_tunable(arguments: EngineArgs) -> None:
    if not current_platform.is_cuda():
        raise ValueError("There is no NVIDIA GPU here, and the CPU's kernels need no tuning; run it where you serve.")
    if arguments.quantization not in (None, NAME):
        raise ValueError(f"Only --quantization {NAME} uses what is tuned; remove --quantization.")
    if arguments.nnodes > 1:
        raise ValueError("It cannot start other nodes; use one, or --distributed-executor-backend ray.")
    if arguments.data_parallel_size > 1 and not arguments.enable_expert_parallel:
        raise ValueError(
            "It runs one engine, which cannot split each expert as data parallel ranks do; pass "
            "--enable-expert-parallel if you serve so, or else those ranks as --tensor-parallel-size."
        )


def _with_fewer_layers(overrides: dict[str, Any], model: ModelConfig, num_layers: int) -> dict[str, Any]:
    """The user's --hf-overrides, with the depth and every list that has an entry for each layer cut short."""
    depth = model.get_total_num_hidden_layers()
    if depth <= num_layers:
        return overrides
    cut: dict[str, Any] = {"num_hidden_layers": num_layers}
    for key, value in model.hf_text_config.to_dict().items():
        is_sequence = isinstance(value, str if key.endswith("pattern") else list)
        if is_sequence and len(value) == depth:
            cut[key] = value[:num_layers]
    if model.hf_text_config is model.hf_config:
        return overrides | cut
    return overrides | {"text_config": overrides.get("text_config", {}) | cut}


def _plan_for(arguments: EngineArgs, max_model_len: int) -> Plan:
    """Loads that the user's engine can meet."""
    max_batch = arguments.max_num_seqs or _LARGE_BATCH
    batch = min(max_batch, _DECODE_BATCHES[-1])
    batches = {size for size in (*_DECODE_BATCHES, batch, _LARGE_BATCH) if size <= max_batch}
    steps = min(_STEPS, max(max_model_len // 64, 1))
    cache_bytes = min(arguments.kv_cache_memory_bytes or _CACHE_BYTES, _CACHE_BYTES)
    plan = Plan(tuple(sorted(batches)), (), Load(batch, 0), cache_bytes, steps)

    def whole_blocks(tokens: int) -> int:
        return tokens - tokens % _CONTEXT_MULTIPLE

    context = whole_blocks(min(_TYPICAL_CONTEXT, max_model_len - answer_tokens(plan)))
    if context < 2 * max(batch, _CONTEXT_MULTIPLE):
        raise ValueError(f"A context of {max_model_len} is too short to time; raise it, or lower --max-num-seqs.")
    prefill = min(_PREFILL_TOKENS, context, max(arguments.max_num_batched_tokens or context, 2 * batch))
    return replace(
        plan,
        batches=(*(size for size in plan.batches if size < prefill), prefill),
        contexts=(context, whole_blocks(min(_LONG_CONTEXT, max_model_len))),
        typical=Load(batch, context),
    )


def run_trial(model: str, flags: list[str], num_layers: int, snugs_option: str | None, table: Table) -> Trial:
    """All kernels are vLLM's, but for those of the option `snugs_option`, which get the table's tiles."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The steps are taken one by one, so the core must be here.
    # A router of random weights would send every token to the same few experts.
    os.environ["VLLM_MOE_ROUTING_SIMULATION_STRATEGY"] = "uniform_random"
    arguments, plan, has_int4_cache, _ = settings_of(model, flags, num_layers)
    given = given_options(arguments.additional_config) or {}
    options = {key: given[key] for key in _KEPT_OPTIONS if key in given}
    options |= {"guard": "off", "self_check": False, "expert_kernels": "stock", "attention_kernels": "stock"}
    if snugs_option:
        options[snugs_option] = "snug"
    arguments.additional_config = {**arguments.additional_config, NAME: options, TRIAL_KEY: table}

    engine = LLMEngine.from_engine_args(arguments)
    try:
        subjects, untuned = engine.apply_model(functools.partial(find_subjects, has_int4_cache=has_int4_cache))[0]
        return Trial(engine.apply_model(kernels_of)[0], time_steps(engine, plan), subjects, untuned)
    finally:
        engine.engine_core.shutdown()
