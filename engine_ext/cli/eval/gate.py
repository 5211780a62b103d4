"""The thresholds that set the exit status of `snug eval`."""

import argparse
from collections.abc import Mapping
from typing import Any

from engine_ext.cli.eval.settings import PLAIN_PREFIX, REFERENCE

_MEASURES_THAT_DROP = {"recall_change": "recall", "tool_calls_change": "well-formed tool calls"}


def _is_gated(name: str) -> bool:
    """The plain rows are there for comparison, and nobody rolls them out."""
    return name != REFERENCE and not name.startswith(PLAIN_PREFIX)


def failures(
    arguments: argparse.Namespace, results: Mapping[str, Any], skipped: Mapping[str, str], is_finished: bool
) -> list[str]:
    """A sentence for each. A gate that has measured nothing, or not what it was asked to, does not pass."""
    if arguments.max_kl is None and arguments.max_drop is None:
        return []
    found = []
    for name in filter(_is_gated, results):
        found += _failures_of_row(arguments, name, results[name])
    for name in arguments.rows or ():
        if name in skipped and _is_gated(name):
            found.append(f"{name} was not measured.")
    if arguments.max_drop is not None:
        found += _measures_that_cannot_drop(results[REFERENCE])
    if is_finished and not found and not any(map(_is_gated, results)):
        found.append("No row was measured that the thresholds apply to.")
    return found


def _measures_that_cannot_drop(reference: Mapping[str, Any]) -> list[str]:
    found = []
    if "recall" in reference and reference["recall"]["value"] == 0:
        found.append("The reference recalls no fact, so no drop can show; lower --recall-length, or pass --facts 0.")
    if "tool_calls" in reference and reference["tool_calls"]["value"] == 0:
        found.append("The reference calls no tool, so no drop can show; pass --tool-call-parser, or --tool-calls 0.")
    return found


def _failures_of_row(arguments: argparse.Namespace, name: str, result: Mapping[str, Any]) -> list[str]:
    found = []
    kl = result["kl"]["value"]
    if arguments.max_kl is not None and not kl <= arguments.max_kl:  # So that NaN fails too.
        found.append(f"{name} has a KL of {kl:.4g}, above --max-kl {arguments.max_kl:g}.")
    for measure, words in _MEASURES_THAT_DROP.items():
        if arguments.max_drop is None or measure not in result:
            continue
        points = round(-100 * result[measure]["value"], 6)
        if points > arguments.max_drop:
            found.append(f"{name} loses {points:.3g} points of {words}, above --max-drop {arguments.max_drop:g}.")
    return found
