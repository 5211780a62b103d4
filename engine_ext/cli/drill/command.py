"""Injects each kind of cache fault into an offline engine, with the guard off and on."""

import argparse
from typing import Any

from engine_ext.cli.engines import in_own_process, revision_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "snug drill MODEL [--revision REVISION] [--json] [arguments of vllm serve]"


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    session = "engine_ext.cli.drill.session:run", arguments.model, arguments.engine_flags + revision_flags(arguments)
    results = {guarded: in_own_process(*session, guarded) for guarded in (True, False)}
    faults = {name: {"guard_off": results[False][name], "guard_on": on} for name, on in results[True].items()}
    missed = [name for name, on in results[True].items() if on.get("missed")]
    return {"model": arguments.model, "faults": faults, "missed": missed}


def _off(result: dict[str, Any]) -> str:
    if "skipped" in result:
        return "skipped"
    if result["finish_reason"] != "length":
        return f"ended with {result['finish_reason']}"
    return f"answered, logprobs off by {result['logprob_shift']:.3f}"


def _on(result: dict[str, Any]) -> str:
    if "skipped" in result:
        return f"skipped: {result['skipped']}"
    late = result["tokens_after_fault"]
    when = f"after {late} token{'s' * (late > 1)}" if late else "before a token"
    outcome = f"{result['action']} by '{result['rule']}' {when}" if result["rule"] else "answered"
    return f"MISSED: {outcome}" if result["missed"] else outcome


def render(drill: dict[str, Any]) -> str:
    faults = drill["faults"]
    rows = [("Fault", "Guard off", "Guard on")]
    rows += [(name.replace("_", " "), _off(both["guard_off"]), _on(both["guard_on"])) for name, both in faults.items()]
    staged = sum("skipped" not in both["guard_on"] for both in faults.values())
    return "\n".join(
        [
            *(f"{fault:38}{off:35}{on}" for fault, off, on in rows),
            "",
            f"The guard caught {staged - len(drill['missed'])} of {staged} faults in {drill['model']}.",
            "The scrub ran as fast as its cap allows, and any KV connector was left out.",
        ]
    )
