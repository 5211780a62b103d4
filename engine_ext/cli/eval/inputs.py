"""What every engine of an evaluation is given, and what each gives back. Both are in tokens."""

import itertools
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from engine_ext.cli.eval import tool_calls
from engine_ext.cli.eval.measures import Predictions
from engine_ext.cli.eval.recall import RecallPrompt, recall_prompt
from quant_methods.offline.calibration.data import DrawnDocuments

if TYPE_CHECKING:
    from quant_methods.offline.calibration.prompts import Prompter

MIN_SAMPLES = 4
MAX_REPLY_TOKENS = 192
_MIN_RECALL_CONTEXT = 4096


class Inputs(msgspec.Struct):
    samples: list[list[int]]
    recall: RecallPrompt | None = None
    tool_prompts: list[list[int]] = []
    skipped: dict[str, str] = {}  # Why recall or tool calls cannot be measured on this model.

    def longest_sequence(self) -> int:
        """With the tokens that the engine will add to it."""
        lengths = [len(sample) + 1 for sample in self.samples]
        lengths += [len(prompt) + MAX_REPLY_TOKENS for prompt in self.tool_prompts]
        if self.recall is not None:
            lengths.append(len(self.recall.tokens) + 1)
        return max(lengths)


class Outputs(NamedTuple):
    predictions: list[Predictions]  # For each sample.
    recalled: list[bool]  # For each fact.
    tool_replies: list[list[int]]


def draw_samples(documents: DrawnDocuments, model: str, revision: str | None, fill: bool) -> list[list[int]]:
    """With `fill`, short documents are joined, so that every sample has the full length."""
    pieces = documents.rows(model, revision) if fill else documents.pieces(model, revision)
    samples = []
    num_tokens = 0
    for piece in pieces:
        if num_tokens >= documents.sampling.tokens:
            break
        if len(piece) > 1:  # A single token leaves nothing to predict.
            samples.append(piece)
            num_tokens += len(piece)
    if len(samples) < MIN_SAMPLES:
        raise ValueError(
            f"An interval needs {MIN_SAMPLES} samples or more, and there are {len(samples)}; "
            "give more data, raise --tokens, or lower --sample-length."
        )
    return samples


def add_recall(inputs: Inputs, prompter: "Prompter", num_facts: int, length: int, context: int) -> None:
    """The facts are planted in the samples' text. In a model with a short context, the prompt is shorter."""
    if context < _MIN_RECALL_CONTEXT:
        inputs.skipped["recall"] = f"the context is only {context:,} tokens"
        return
    bos_tokens = prompter.bos_tokens
    text = list(itertools.chain.from_iterable(sample[len(bos_tokens) :] for sample in inputs.samples))
    encode = partial(prompter.tokenizer.encode, add_special_tokens=False)
    prompt = recall_prompt(num_facts, length, text, bos_tokens, encode)
    if len(prompt.tokens) >= context:
        repeated_tokens = len(prompt.tokens) - prompt.codes[0][0]
        margin = 64  # For the heading, and the first fact's lead.
        prompt = recall_prompt(num_facts, context - repeated_tokens - margin, text, bos_tokens, encode)
    inputs.recall = prompt


def add_tool_prompts(inputs: Inputs, prompter: "Prompter", num_requests: int, context: int) -> None:
    from quant_methods.offline.calibration.prompts import DocumentRefused

    prompts = []
    try:
        for index in range(num_requests):
            prompts += prompter.prompts(tool_calls.chat_request(index))
    except DocumentRefused:
        inputs.skipped["tool_calls"] = "the model has no chat template that takes tools"
        return
    if not tool_calls.offers_the_tools(prompter.tokenizer.decode(prompts[0])):
        inputs.skipped["tool_calls"] = "the model's chat template leaves tools out"
    elif max(map(len, prompts)) + MAX_REPLY_TOKENS > context:
        inputs.skipped["tool_calls"] = f"the context is only {context:,} tokens"
    else:
        inputs.tool_prompts = prompts
