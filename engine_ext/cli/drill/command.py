"""Injects each kind of cache fault into an offline engine, with the guard off and on."""

import argparse
from typing import Any

from engine_ext.cli.engines import in_own_process, revision_flags

_SESSION = "engine_ext.cli.drill.session:run"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "snug drill MODEL [--revision REVISION] [--json] [arguments of vllm serve]"


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    flags = arguments.engine_flags + revision_flags(arguments)
    guard_on = in_own_process(_SESSION, arguments.model, flags, True)
    guard_off = in_own_process(_SESSION, arguments.model, flags, False)
    faults = {name: {"guard_off": guard_off[name], "guard_on": guard_on[name]} for name in guard_on}
    missed = [name for name, result in guard_on.items() if result.get("missed")]
    return {"model": arguments.model, "faults": faults, "missed": missed}


def _describe_unguarded(result: dict[str, Any]) -> str:
    if "skipped" in result:
        return "skipped"
    if result["finish_reason"] != "length":
        return f"ended with {result['finish_reason']}"
    return f"answered, logprobs off by {result['logprob_shift']:.3f}"


def _describe_delay(num_tokens: int) -> str:
    if num_tokens == 0:
        return "before a token"
    if num_tokens == 1:
        return "after 1 token"
    return f"after {num_tokens} tokens"


def _describe_guarded(result: dict[str, Any]) -> str:
    if "skipped" in result:
        return f"skipped: {result['skipped']}"
    outcome = "answered"
    if result["rule"]:
        outcome = f"{result['action']} by '{result['rule']}' {_describe_delay(result['tokens_after_fault'])}"
    return f"MISSED: {outcome}" if result["missed"] else outcome


def _table_row(fault: str, guard_off: str, guard_on: str) -> str:
    return f"{fault:44}{guard_off:35}{guard_on}"


def render(drill: dict[str, Any]) -> str:
    lines = [_table_row("Fault", "Guard off", "Guard on")]
    for name, results in drill["faults"].items():
        guard_off = _describe_unguarded(results["guard_off"])
        guard_on = _describe_guarded(results["guard_on"])
        lines.append(_table_row(name.replace("_", " "), guard_off, guard_on))
    num_staged = sum("skipped" not in results["guard_on"] for results in drill["faults"].values())
    num_caught = num_staged - len(drill["missed"])
    lines.append("")
    lines.append(f"The guard caught {num_caught} of {num_staged} faults in {drill['model']}.")
    lines.append("Any KV connector was left out.")
    return "\n".join(lines)
