"""Turns the arguments into an evaluation's inputs: new ones, or those that a reference keeps."""

import argparse

from engine_ext.cli.configs import Config
from engine_ext.cli.eval.arguments import DEFAULT_FACTS, DEFAULT_RECALL_LENGTH, DEFAULT_TOKENS, DEFAULT_TOOL_CALLS
from engine_ext.cli.eval.inputs import MIN_SAMPLES, Inputs, Outputs, add_recall, add_tool_prompts, draw_samples
from engine_ext.cli.eval.reference import Reference
from engine_ext.cli.sampling import sampling_of
from quant_methods.offline.calibration.data import DrawnDocuments
from quant_methods.offline.calibration.prompts import Prompter

_USE_ANOTHER = "remove it, or give --reference a new path"


def _text_config(config: Config) -> Config:
    return Config(config.get("text_config") or config)


def _samples(arguments: argparse.Namespace, config: Config) -> list[list[int]]:
    """Up to its top-k, sparse attention reads every token. So by default, half of each sample lies beyond that."""
    sampling = sampling_of(arguments)
    top_k = _text_config(config).size("index_topk", default=0)
    is_lengthened = arguments.sample_length is None and 2 * top_k > sampling.length
    if is_lengthened:
        tokens = arguments.tokens or max(DEFAULT_TOKENS, MIN_SAMPLES * 2 * top_k)
        sampling = sampling._replace(tokens=tokens, length=2 * top_k)
    return draw_samples(DrawnDocuments(sampling), arguments.model, arguments.revision, fill=is_lengthened)


def new_inputs(arguments: argparse.Namespace, config: Config, prompter: Prompter, context: int) -> Inputs:
    inputs = Inputs(_samples(arguments, config))
    num_facts = DEFAULT_FACTS if arguments.facts is None else arguments.facts
    if num_facts:
        length = DEFAULT_RECALL_LENGTH if arguments.recall_length is None else arguments.recall_length
        add_recall(inputs, prompter, num_facts, length, context)
    num_requests = DEFAULT_TOOL_CALLS if arguments.tool_calls is None else arguments.tool_calls
    if num_requests:
        add_tool_prompts(inputs, prompter, num_requests, context)
    return inputs


def kept_inputs(
    arguments: argparse.Namespace, config: Config, prompter: Prompter, context: int, reference: Reference
) -> tuple[Inputs, Outputs]:
    """The reference's inputs and outputs. Any argument about the inputs must agree with them, or turn a measure off."""
    inputs = reference.inputs
    outputs = reference.outputs
    path = arguments.reference
    if arguments.data is None and (arguments.tokens or arguments.sample_length):
        raise ValueError(f"The samples come from {path}; remove --tokens and --sample-length.")
    if arguments.data is not None and _samples(arguments, config) != inputs.samples:
        raise ValueError(f"{path} has other samples than --data, --tokens and --sample-length give; {_USE_ANOTHER}.")

    if arguments.facts == 0:
        inputs.recall = None
    elif arguments.facts is not None or arguments.recall_length is not None:
        asked = Inputs(inputs.samples)
        length = DEFAULT_RECALL_LENGTH if arguments.recall_length is None else arguments.recall_length
        add_recall(asked, prompter, arguments.facts or len(outputs.recalled) or DEFAULT_FACTS, length, context)
        if asked.recall != inputs.recall:
            raise ValueError(f"{path} has other facts than --facts and --recall-length give; {_USE_ANOTHER}.")

    if arguments.tool_calls == 0:
        inputs.tool_prompts = []
    elif arguments.tool_calls not in (None, len(inputs.tool_prompts)) and "tool_calls" not in inputs.skipped:
        raise ValueError(f"{path} has {len(inputs.tool_prompts)} tool calls, unlike --tool-calls; {_USE_ANOTHER}.")
    return inputs, outputs
