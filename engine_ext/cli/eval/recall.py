"""Long-context recall: facts planted at even depths of one long prompt, which then repeats them in another order.

A fact is recalled if each token of its repeated code is the likeliest at its place, so that greedy decoding would have
given the code. One pass thus asks for all the facts, and needs no chat template.
"""

import itertools
import random
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import msgspec

if TYPE_CHECKING:
    from engine_ext.cli.eval.measures import Predictions

_KINDS = (
    *("red", "blue", "green", "white", "black", "golden", "silver", "old", "young", "small"),
    *("giant", "quiet", "angry", "clever", "lazy", "wild", "northern", "southern", "spotted", "striped"),
)
_ANIMALS = (
    *("otter", "heron", "badger", "lynx", "walrus", "falcon", "camel", "gecko", "moose", "panda"),
    *("raven", "shark", "tiger", "zebra", "bison", "crane", "dingo", "ferret", "koala", "llama"),
)
MAX_FACTS = len(_KINDS) * len(_ANIMALS)

Encode = Callable[[str], list[int]]


class RecallPrompt(msgspec.Struct):
    tokens: list[int]
    codes: list[tuple[int, int]]  # For each fact, where its repeated code starts and ends among the tokens.


class _Fact(NamedTuple):
    lead: list[int]
    code: list[int]


def _draw_facts(generator: random.Random, num_facts: int, encode: Encode) -> list[_Fact]:
    owners = generator.sample(list(itertools.product(_KINDS, _ANIMALS)), num_facts)
    codes = generator.sample(range(10_000, 100_000), num_facts)
    facts = []
    for (kind, animal), code in zip(owners, codes, strict=True):
        facts.append(_Fact(encode(f"\nThe secret code of the {kind} {animal} is"), encode(f" {code}")))
    return facts


def recall_prompt(
    num_facts: int, length: int, text: Sequence[int], bos_tokens: list[int], encode: Encode
) -> RecallPrompt:
    """The facts lie in the first `length` tokens, between passages of `text`, which is repeated if it is too short."""
    generator = random.Random(0)
    facts = _draw_facts(generator, num_facts, encode)
    full_stop = encode(".")
    new_line = encode("\n")
    fact_tokens = sum(len(fact.lead + fact.code + full_stop + new_line) for fact in facts)
    passage_length = (length - len(bos_tokens) - fact_tokens) // num_facts
    if passage_length < 0:
        raise ValueError(f"{num_facts} facts take {fact_tokens:,} tokens; lower --facts, or raise --recall-length.")

    tokens = list(bos_tokens)
    filler = itertools.cycle(text)
    for fact in facts:
        tokens += itertools.islice(filler, passage_length)
        tokens += fact.lead + fact.code + full_stop + new_line

    tokens += encode("\nHere are all the secret codes again.")
    codes = []
    for fact in generator.sample(facts, num_facts):
        tokens += fact.lead
        codes.append((len(tokens), len(tokens) + len(fact.code)))
        tokens += fact.code + full_stop
    return RecallPrompt(tokens, codes)


def recalled(prompt: RecallPrompt, predictions: "Predictions") -> list[bool]:
    """Nothing predicts the first token, so the predictions are one place ahead of the tokens."""
    is_right = predictions.greedy_tokens() == prompt.tokens[1:]
    return [bool(is_right[start - 1 : end - 1].all()) for start, end in prompt.codes]
