"""Recall, tool calls and the gate."""

import argparse

import numpy as np
import pytest
from transformers import AutoTokenizer

from engine_ext.cli.eval import tool_calls
from engine_ext.cli.eval.gate import failures
from engine_ext.cli.eval.measures import Predictions, compare_scores, interval
from engine_ext.cli.eval.recall import MAX_FACTS, recall_prompt, recalled

from rig.models.texts import add_verbatim_tokenizer


def encode(text):
    return list(text.encode())


def test_facts_lie_at_even_depths_and_each_is_asked_for_once():
    prompt = recall_prompt(MAX_FACTS, 40_000, encode("~"), [0], encode)
    planted, repeated = bytes(prompt.tokens).decode().split("\nHere are all the secret codes again.")
    assert 40_000 - MAX_FACTS < len(planted) <= 40_000
    facts = [line for line in planted.splitlines() if line.startswith("The secret")]
    assert len({fact.partition(" is ")[0] for fact in facts}) == MAX_FACTS
    assert sorted(repeated.splitlines()[1:]) == sorted(facts)
    assert repeated.splitlines()[1:] != facts
    assert planted[20_000:].count("The secret") == pytest.approx(MAX_FACTS / 2, abs=4)
    assert all(bytes(prompt.tokens[start:end]).strip().isdigit() for start, end in prompt.codes)
    with pytest.raises(ValueError, match="lower --facts, or raise --recall-length"):
        recall_prompt(100, 1000, encode("~"), [], encode)


@pytest.mark.parametrize(("offset", "expected"), [(-1, True), (0, False), (5, False), (6, True)])
def test_one_wrong_token_loses_its_own_fact_alone(offset, expected):
    prompt = recall_prompt(3, 400, encode("~"), [], encode)
    likeliest = np.array(prompt.tokens)
    start, _end = prompt.codes[1]
    likeliest[start + offset] += 1
    tokens = np.stack([prompt.tokens[1:], likeliest[1:]], 1)
    assert recalled(prompt, Predictions(tokens, np.zeros(tokens.shape))) == [True, expected, True]


ARGUMENTS = '{"city": "Oslo", "days": 2}'
CALL = f'{{"name": "get_forecast", "arguments": {ARGUMENTS}}}'


@pytest.mark.parametrize(
    ("reply", "is_well_formed"),
    [
        (f"<tool_call>[{CALL}]", True),
        (f"<think>{{</think><tool_call>\n{CALL}\n</tool_call>", True),
        (CALL.replace("arguments", "parameters"), True),
        (f"<|tool_call_begin|>functions.get_forecast:0<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|>", True),
        (f"<tool_call>[{CALL}", False),
        (CALL.replace("2", '"2"'), False),
        (CALL.replace(', "days": 2', ""), False),
        ("Not get_forecast: " + CALL.replace("get_forecast", "book_table"), False),
        ("get_forecast will tell you.", False),
        ("get_forecast" + '{"a":' * 100_000, False),
    ],
    ids=range(10),
)
def test_call_as_json(reply, is_well_formed):
    assert tool_calls.is_well_formed(0, reply, None, None) == is_well_formed


def test_call_in_another_form_goes_through_vllms_parser(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(add_verbatim_tokenizer(tmp_path))
    reply = '[get_forecast(city="Oslo", days=2)]'
    assert not tool_calls.is_well_formed(0, reply, None, tokenizer)
    assert tool_calls.is_well_formed(0, reply, "pythonic", tokenizer)
    assert not tool_calls.is_well_formed(1, reply, "pythonic", tokenizer)


def test_requests_all_differ():
    texts = {tool_calls.chat_request(index)["messages"][0]["content"] for index in range(tool_calls.MAX_REQUESTS)}
    assert len(texts) == tool_calls.MAX_REQUESTS


def test_change_is_paired():
    reference = [True, False] * 50
    share, change = compare_scores(reference, reference)
    assert interval(share)["low"] < 0.45
    assert interval(change) == {"value": 0, "low": 0, "high": 0}
    assert interval(compare_scores(reference, [False, *reference[1:]])[1])["value"] == pytest.approx(-0.01)


def row(kl, recall_change=0.0):
    return {"kl": {"value": kl}, "recall_change": {"value": recall_change}}


@pytest.mark.parametrize(
    ("results", "skipped", "rows", "expected"),
    [
        ({"plain_cache": row(9), "cache": row(0.02, -0.07)}, {}, None, []),
        ({"cache": row(0.021)}, {}, None, ["cache has a KL of 0.021"]),
        ({"cache": row(float("nan"))}, {}, None, ["cache has a KL of nan"]),
        ({"cache": row(0, -0.08)}, {}, None, ["cache loses 8 points of recall"]),
        ({"experts": row(0)}, {"cache": ""}, None, []),
        ({"experts": row(0)}, {"cache": ""}, ["cache", "experts"], ["cache was not measured"]),
        ({}, {"cache": ""}, None, ["No row was measured"]),
        ({"reference": {"tool_calls": {"value": 0}}, "cache": row(0)}, {}, None, ["The reference calls no tool"]),
    ],
)
def test_gate(results, skipped, rows, expected):
    results = {"reference": row(0)} | results
    found = failures(argparse.Namespace(max_kl=0.02, max_drop=7, rows=rows), results, skipped, is_finished=True)
    assert len(found) == len(expected)
    assert all(map(str.startswith, found, expected))
