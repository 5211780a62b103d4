"""One engine with an operator's settings, through every fault. Each runs in a process of its own."""

import os
import sys
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.llm_engine import LLMEngine

from engine_ext.cli.drill import trial
from engine_ext.cli.drill.faults import FAULTS, NAMES, Fault, NotStaged
from engine_ext.cli.drill.traffic import Traffic
from engine_ext.cli.flags import parse_flags
from engine_ext.handoff.configure import BLOCK_SIZE
from quant_methods.options import NAME, given_options, read_options

_FASTEST_SCRUB = 1e-3
_REPLACED = ("checksums", "scrub_seconds", "role", "decode_cache", "staging_tokens")


def engine_arguments(model: str, flags: list[str], guarded: bool) -> EngineArgs:
    arguments = parse_flags("snug drill", model, flags)
    options, given = read_options(arguments.additional_config), given_options(arguments.additional_config)
    refusals = {
        'The guard is off in these settings; remove "guard": "off".': options.guard == "off",
        "The drill runs one engine; pass --data-parallel-size 1.": arguments.data_parallel_size > 1,
        "The drill cannot start other nodes; use one, or --distributed-executor-backend ray.": arguments.nnodes > 1,
        f"The drill runs {len(NAMES)} requests at once; raise --max-num-seqs.": 0
        < (arguments.max_num_seqs or 0)
        < len(NAMES),
    }
    for message, applies in refusals.items():
        if applies:
            raise ValueError(message)
    if given is None and arguments.quantization is None:
        arguments.quantization = NAME
    ours = {key: value for key, value in (given or {}).items() if key not in _REPLACED}
    if options.role != "both":  # A pool's blocks and precision, without its connector.
        ours["experts"], arguments.block_size = options.experts, arguments.block_size or BLOCK_SIZE
        if options.role == "prefill" and arguments.kv_cache_dtype == "auto":
            arguments.kv_cache_dtype = str(arguments.create_model_config().dtype).removeprefix("torch.")
        if not arguments.kv_cache_dtype.startswith(("auto", "fp8")):
            ours["calibration"] = "off"
    scrub = {"scrub_seconds": _FASTEST_SCRUB} if options.checksums else {"checksums": False}
    arguments.additional_config = {**arguments.additional_config, NAME: ours | (scrub if guarded else {"guard": "off"})}
    return arguments


def _unguarded(engine: LLMEngine, fault: Fault) -> dict[str, Any]:
    clean, faulty = (trial.run(engine, fault.scenario, faulty) for faulty in (False, True))
    shifts = (abs(ours - theirs) for ours, theirs in zip(faulty.logprobs, clean.logprobs, strict=False))
    return {"finish_reason": faulty.victim.finish_reason, "logprob_shift": max(shifts, default=0.0)}


def _guarded(engine: LLMEngine, fault: Fault) -> dict[str, Any]:
    found = trial.run(engine, fault.scenario, True)
    mode, aborted = found.traffic.scheduler.guard_mode, found.victim.finish_reason == "error"
    late = max((len(found.victim.token_ids) if aborted else found.caught_at) - found.sound_tokens, 0)
    spared = found.traffic.outputs["bystander"].finish_reason == "length"
    action = "aborted" if aborted else {"log": "logged", "recompute": "recomputed"}.get(mode)
    return {
        "rule": found.rule,
        "action": action if found.rule else None,
        "tokens_after_fault": late if found.rule else len(found.victim.token_ids) - found.sound_tokens,
        "missed": not (found.rule and action and spared and (fault.needs_scrub or not late)),
    }


def run(model: str, flags: list[str], guarded: bool) -> dict[str, dict[str, Any]]:
    label = f"guard {'on' if guarded else 'off'}"
    arguments = engine_arguments(model, flags, guarded)
    print(f"{label}: starting the engine", file=sys.stderr)
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0")  # The faults reach into the scheduler.
    engine = LLMEngine.from_engine_args(arguments, UsageContext.OPENAI_API_SERVER)
    try:
        if "generate" not in engine.get_supported_tasks() or not Traffic(engine).groups:
            raise ValueError("The drill needs a model that generates text with attention.")
        results = {}
        for count, (name, fault) in enumerate(FAULTS.items(), 1):
            print(f"{label}: {count}/{len(FAULTS)} {name}", file=sys.stderr)
            try:
                results[name] = (_guarded if guarded else _unguarded)(engine, fault)
            except NotStaged as reason:
                results[name] = {"skipped": str(reason)}
        return results
    finally:
        engine.engine_core.shutdown()
