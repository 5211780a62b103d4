"""One run of `snug eval`: it checks all that it can, and then starts one engine for each row."""

import argparse
import json
import sys
from typing import Any

import numpy as np
from vllm.tool_parsers import ToolParserManager

from engine_ext.cli.configs import read_config
from engine_ext.cli.engines import in_own_process, revision_flags
from engine_ext.cli.eval import tool_calls
from engine_ext.cli.eval.gate import failures
from engine_ext.cli.eval.inputs import Outputs
from engine_ext.cli.eval.measures import compare, compare_scores, interval
from engine_ext.cli.eval.preparation import kept_inputs, new_inputs
from engine_ext.cli.eval.reference import Reference, read_reference, write_reference
from engine_ext.cli.eval.settings import (
    CALIBRATED_PREFIX,
    PLAIN_PREFIX,
    REFERENCE,
    Setting,
    Skipped,
    checked_settings,
    chosen_rows,
    part_of,
)
from engine_ext.cli.eval.table import one_row
from engine_ext.cli.files import require_writable, write_whole
from engine_ext.cli.flags import parse_flags
from quant_methods.formats import source_of
from quant_methods.offline.calibration.prompts import Prompter
from quant_methods.options import NAME


class Evaluation:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        _check_arguments(arguments)
        kept = read_reference(arguments.reference) if _has_reference(arguments) else None
        settings, self._weights_digest = checked_settings(
            arguments.model, arguments.revision, arguments.compressed, arguments.calibration
        )
        self._settings = chosen_rows(settings, arguments.rows)

        config = read_config(arguments.model, arguments.revision)
        self._prompter = Prompter(arguments.model, arguments.revision, arguments.trust_remote_code)
        context = _context_of(arguments, self._engine_flags(settings[REFERENCE]))
        self._reference: Outputs | None = None
        if kept is None:
            self._inputs = new_inputs(arguments, config, self._prompter, context)
        elif kept.weights_digest != self._weights_digest:
            raise ValueError(
                f"{arguments.reference} was made with other weights than {arguments.model}; give a new path."
            )
        else:
            self._inputs, self._reference = kept_inputs(arguments, config, self._prompter, context, kept)
        if arguments.max_drop is not None and self._inputs.recall is None and not self._inputs.tool_prompts:
            raise ValueError("Neither recall nor tool calls are measured here; remove --max-drop.")

        self._estimates: dict[str, dict[str, np.ndarray]] = {}  # By row, and then by measure.
        self._skipped: dict[str, str] = {}

    def run(self) -> dict[str, Any]:
        for number, (name, setting) in enumerate(self._settings.items(), start=1):
            outputs = self._outputs_of(name, setting, label=f"{number}/{len(self._settings)} {name}")
            if isinstance(outputs, Skipped):
                self._skipped[name] = outputs.reason
                print(f"{name}: skipped, as {outputs.reason}.", file=sys.stderr)
            else:
                self._estimates[name] = self._measure(name, outputs)
                print(one_row(name, self._results()[name]), file=sys.stderr)
            if self._arguments.output is not None:
                write_whole(self._arguments.output, "--output", json.dumps(self._summary(), indent=2).encode())
        return self._summary()

    def _outputs_of(self, name: str, setting: Setting, label: str) -> Outputs | Skipped:
        if name == REFERENCE and self._reference is not None:
            return self._reference
        for skipped_name, reason in self._skipped.items():
            if part_of(skipped_name) == part_of(name):
                return Skipped(reason)

        flags = self._engine_flags(setting)
        session = "engine_ext.cli.eval.session:predict"
        outputs = in_own_process(
            session, label, setting, flags, self._inputs, _group_size_of(self._arguments.compressed)
        )
        if name == REFERENCE:
            self._reference = outputs
            if self._arguments.reference is not None:
                write_reference(self._arguments.reference, Reference(self._weights_digest, self._inputs, outputs))
        return outputs

    def _engine_flags(self, setting: Setting) -> list[str]:
        arguments = self._arguments
        flags = list(arguments.engine_flags)
        if arguments.trust_remote_code:
            flags.append("--trust-remote-code")
        if setting.model == arguments.model:  # The revision is not that of --compressed.
            flags += revision_flags(arguments)
        return flags

    def _measure(self, name: str, outputs: Outputs) -> dict[str, np.ndarray]:
        reference = self._reference
        assert reference is not None
        estimates = compare(reference.predictions, outputs.predictions)
        if self._inputs.recall is not None:
            estimates["recall"], estimates["recall_change"] = compare_scores(reference.recalled, outputs.recalled)
        if self._inputs.tool_prompts:
            scores = compare_scores(self._well_formed(reference), self._well_formed(outputs))
            estimates["tool_calls"], estimates["tool_calls_change"] = scores

        part = part_of(name)
        if name.startswith(CALIBRATED_PREFIX) and part in self._estimates:
            estimates["kl_ratio"] = estimates["kl"] / self._estimates[part]["kl"]
        if PLAIN_PREFIX + part in self._estimates:
            estimates["kl_ratio_to_plain"] = estimates["kl"] / self._estimates[PLAIN_PREFIX + part]["kl"]
        return estimates

    def _well_formed(self, outputs: Outputs) -> list[bool]:
        tokenizer = self._prompter.tokenizer
        scores = []
        for index, tokens in enumerate(outputs.tool_replies):
            reply = tokenizer.decode(tokens, skip_special_tokens=False).removesuffix(tokenizer.eos_token or "")
            scores.append(tool_calls.is_well_formed(index, reply, self._arguments.tool_call_parser, tokenizer))
        return scores

    def _results(self) -> dict[str, dict[str, dict[str, float]]]:
        results = {}
        for name, estimates_by_measure in self._estimates.items():
            results[name] = {measure: interval(estimates) for measure, estimates in estimates_by_measure.items()}
        return results

    def _summary(self) -> dict[str, Any]:
        """What `--json` prints, as far as it is known."""
        inputs = self._inputs
        results = self._results()
        pending = [name for name in self._settings if name not in results and name not in self._skipped]
        return {
            "model": self._arguments.model,
            "samples": len(inputs.samples),
            "tokens": sum(len(sample) - 1 for sample in inputs.samples),
            "facts": len(inputs.recall.codes) if inputs.recall else 0,
            "recall_tokens": len(inputs.recall.tokens) if inputs.recall else 0,
            "tool_requests": len(inputs.tool_prompts),
            "results": results,
            "skipped": self._skipped,
            "skipped_measures": inputs.skipped,
            "pending": pending,
            "failures": failures(self._arguments, results, self._skipped, is_finished=not pending),
        }


def _has_reference(arguments: argparse.Namespace) -> bool:
    return arguments.reference is not None and arguments.reference.exists()


def _check_arguments(arguments: argparse.Namespace) -> None:
    if arguments.data is None and not _has_reference(arguments):
        raise ValueError("Give --data, or a --reference that exists.")
    parsers = ToolParserManager.list_registered()
    if arguments.tool_call_parser not in (None, *parsers):
        raise ValueError(f"vLLM has no --tool-call-parser {arguments.tool_call_parser!r}; use {', '.join(parsers)}.")
    if arguments.output is not None:
        is_the_reference = arguments.reference and arguments.reference.resolve() == arguments.output.resolve()
        if arguments.output.exists() or is_the_reference:
            raise ValueError(f"{arguments.output} exists, or is the reference; give another --output.")
        require_writable(arguments.output, "--output")
    if arguments.reference is not None and not _has_reference(arguments):
        require_writable(arguments.reference, "--reference")


def _context_of(arguments: argparse.Namespace, flags: list[str]) -> int:
    """The longest sequence that the model can take, as vLLM reads that from its configuration."""
    engine_arguments = parse_flags("snug eval", arguments.model, flags)
    engine_arguments.max_model_len = None
    engine_arguments.quantization = NAME
    return engine_arguments.create_model_config().max_model_len


def _group_size_of(compressed: str | None) -> int | None:
    if not compressed:
        return None
    return source_of(read_config(compressed).get("quantization_config")).group_size
