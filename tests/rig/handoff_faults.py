"""Handoffs that go wrong. Each fault prefills a prompt, and yields the parameters that the decode pool is to get."""

import contextlib
import itertools
from unittest import mock

from engine_ext.handoff.decode.receiver import Receiver
from engine_ext.handoff.parameters import sign
from engine_ext.handoff.secret import read_secret

from rig.models.checkpoints import random_tokens
from rig.pools import change_a_byte, free_early

_seeds = itertools.count(100)


def fresh(length=70):
    """A prompt that no pool has seen."""
    return random_tokens(next(_seeds), length)


def signed(parameters):
    """As a prefill pool would sign these, had it made them so by a fault of its own."""
    return parameters | {"snug": parameters["snug"] | {"signature": sign(parameters, read_secret())}}


def one_block_of_many():
    """NIXL moves only the first block of each group, and reports success."""
    stock = Receiver._apply_prefix_caching

    def first_blocks(block_ids_by_group):
        return [block_ids[:1] for block_ids in block_ids_by_group]

    def shortened(*arguments, **keywords):
        local_block_ids, remote_block_ids = stock(*arguments, **keywords)
        return first_blocks(local_block_ids), first_blocks(remote_block_ids)

    return mock.patch.object(Receiver, "_apply_prefix_caching", shortened)


@contextlib.contextmanager
def short_transfer(prefiller, prompt):
    with one_block_of_many():
        yield prefiller.prefill(prompt)


@contextlib.contextmanager
def reused_blocks(prefiller, prompt):
    parameters = prefiller.prefill(prompt)
    prefiller.call(free_early, parameters)
    later_parameters = prefiller.prefill(fresh(len(prompt)))
    assert later_parameters["remote_block_ids"] == parameters["remote_block_ids"]
    yield parameters


@contextlib.contextmanager
def changed_byte(prefiller, prompt):
    parameters = prefiller.prefill(prompt)
    prefiller.call(change_a_byte, parameters, 2, 0)  # In block 2 of layer 0.
    yield parameters


@contextlib.contextmanager
def changed_byte_in_the_last_block(prefiller, prompt):
    parameters = prefiller.prefill(prompt)
    prefiller.call(change_a_byte, parameters, -1)
    yield parameters


@contextlib.contextmanager
def blocks_out_of_order(prefiller, prompt):
    parameters = prefiller.prefill(prompt)
    parameters["remote_block_ids"][0].reverse()
    yield signed(parameters)


@contextlib.contextmanager
def another_prompts_parameters(prefiller, prompt):
    yield prefiller.prefill([*prompt[:-1], prompt[-1] ^ 1])


@contextlib.contextmanager
def another_prompts_blocks_and_checksums(prefiller, prompt):
    parameters = prefiller.prefill(fresh(len(prompt)))
    parameters["snug"]["prompt"] = prefiller.prefill(prompt)["snug"]["prompt"]
    yield signed(parameters)


@contextlib.contextmanager
def forged_parameters(prefiller, prompt):
    parameters = prefiller.prefill(prompt)
    parameters["remote_block_ids"][0].reverse()
    yield parameters


# Each with what the decode pool logs.
FAULTS = {
    short_transfer: "Block 1 of the prompt arrived changed",
    reused_blocks: "Block 0 of the prompt arrived changed",
    changed_byte: "Block 2 of the prompt arrived changed",
    changed_byte_in_the_last_block: "Block 4 of the prompt arrived changed",
    blocks_out_of_order: "Block 0 of the prompt arrived changed",
    another_prompts_parameters: "they were made for another",
    another_prompts_blocks_and_checksums: "Block 0 of the prompt arrived changed",
    forged_parameters: "not as a prefill pool signed them",
}
