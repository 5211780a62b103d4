"""Takes one engine, with an operator's settings, through every fault. Each session has a process of its own."""

import os
import sys
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.llm_engine import LLMEngine

from engine_ext.cli.drill import trial
from engine_ext.cli.drill.faults import FAULTS, NAMES, Fault, NotStaged
from engine_ext.cli.flags import parse_flags
from engine_ext.cli.traffic import Traffic
from engine_ext.handoff.configure import BLOCK_SIZE
from quant_methods.formats import INT4_CACHE
from quant_methods.options import NAME, Options, given_options, read_options

# These need a pool's connector.
_DROPPED_OPTIONS = ("role", "decode_cache", "staging_tokens")
_GUARD_OPTIONS = ("checksums", "scrub_seconds")
# By the option "guard": what became of a request that broke a rule and was not aborted.
_ACTIONS = {"log": "logged", "recompute": "recomputed"}


def _require_drillable(arguments: EngineArgs, options: Options) -> None:
    if options.guard == "off":
        raise ValueError('The guard is off in these settings; remove "guard": "off".')
    if arguments.data_parallel_size > 1:
        raise ValueError("The drill runs one engine; pass --data-parallel-size 1.")
    if arguments.nnodes > 1:
        raise ValueError("The drill cannot start other nodes; use one, or --distributed-executor-backend ray.")
    if arguments.max_num_seqs is not None and 0 < arguments.max_num_seqs < len(NAMES):
        raise ValueError(f"The drill runs {len(NAMES)} requests at once; raise --max-num-seqs.")


def _imitate_pool(arguments: EngineArgs, options: Options, drill_options: dict[str, Any]) -> None:
    """Gives the engine a pool's block size and precision, which the dropped option "role" would have set."""
    drill_options["experts"] = options.experts
    arguments.block_size = arguments.block_size or BLOCK_SIZE
    if options.role == "prefill" and arguments.kv_cache_dtype in ("auto", INT4_CACHE):
        model_dtype = arguments.create_model_config().dtype
        arguments.kv_cache_dtype = str(model_dtype).removeprefix("torch.")
    if not arguments.kv_cache_dtype.startswith(("auto", "fp8", INT4_CACHE)):
        drill_options["calibration"] = "off"


def engine_arguments(model: str, flags: list[str], guarded: bool) -> EngineArgs:
    """The operator's settings, with the guard as they have it, or off."""
    arguments = parse_flags("snug drill", model, flags)
    options = read_options(arguments.additional_config)
    _require_drillable(arguments, options)
    given = given_options(arguments.additional_config)
    if given is None and arguments.quantization is None:
        arguments.quantization = NAME

    drill_options = {key: value for key, value in (given or {}).items() if key not in _DROPPED_OPTIONS}
    if options.role != "both":
        _imitate_pool(arguments, options, drill_options)
    if not guarded:
        drill_options = {key: value for key, value in drill_options.items() if key not in _GUARD_OPTIONS}
        drill_options["guard"] = "off"
    arguments.additional_config = {**arguments.additional_config, NAME: drill_options}
    return arguments


def try_unguarded(engine: LLMEngine, fault: Fault) -> dict[str, Any]:
    """How the victim ends, and how far the fault moves its logprobs."""
    clean = trial.run(engine, fault.scenario, faulty=False)
    faulty = trial.run(engine, fault.scenario, faulty=True)
    shifts = [abs(wrong - right) for wrong, right in zip(faulty.logprobs, clean.logprobs, strict=False)]
    return {"finish_reason": faulty.victim.finish_reason, "logprob_shift": max(shifts, default=0.0)}


def try_guarded(engine: LLMEngine, fault: Fault) -> dict[str, Any]:
    """What the guard does about the fault, and whether that is enough."""
    found = trial.run(engine, fault.scenario, faulty=True)
    num_returned = len(found.victim.token_ids)
    if found.rule is None:
        return {"rule": None, "action": None, "tokens_after_fault": num_returned - found.sound_tokens, "missed": True}

    if found.victim.finish_reason == "error":
        action: str | None = "aborted"
        caught_at = num_returned
    else:
        action = _ACTIONS.get(found.traffic.scheduler.options.guard)
        caught_at = found.caught_at
    num_late_tokens = max(caught_at - found.sound_tokens, 0)
    is_in_time = fault.needs_audit or num_late_tokens == 0
    spared_bystander = found.traffic.outputs["bystander"].finish_reason == "length"
    is_caught = action is not None and is_in_time and spared_bystander
    return {"rule": found.rule, "action": action, "tokens_after_fault": num_late_tokens, "missed": not is_caught}


def run(model: str, flags: list[str], guarded: bool) -> dict[str, dict[str, Any]]:
    """Returns the result of each fault, by its name."""
    label = "guard on" if guarded else "guard off"
    try_fault = try_guarded if guarded else try_unguarded
    arguments = engine_arguments(model, flags, guarded)
    print(f"{label}: starting the engine", file=sys.stderr)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The faults reach into the scheduler, so it must be here.
    engine = LLMEngine.from_engine_args(arguments, UsageContext.OPENAI_API_SERVER)
    try:
        if "generate" not in engine.get_supported_tasks() or not Traffic(engine).groups:
            raise ValueError("The drill needs a model that generates text with attention.")
        results = {}
        for number, (name, fault) in enumerate(FAULTS.items(), 1):
            print(f"{label}: {number}/{len(FAULTS)} {name}", file=sys.stderr)
            try:
                results[name] = try_fault(engine, fault)
            except NotStaged as reason:
                results[name] = {"skipped": str(reason)}
        return results
    finally:
        engine.engine_core.shutdown()
