"""Mamba states that go to the wrong block, or come from one, in the simulation. Unguarded, a wrong token gets out."""

import random

import pytest
from vllm.v1.engine import FinishReason

from rig.engines import on_the_cpu
from rig.simulation.engine import Engine, Setting
from rig.simulation.states import StatefulWorker
from rig.simulation.worker import HAS_DETACHED_CHECKPOINTS

pytestmark = on_the_cpu
with_checkpoints = pytest.mark.skipif(not HAS_DETACHED_CHECKPOINTS, reason="vLLM 0.35 keeps them in the block table")
ERROR, LENGTH = FinishReason.ERROR, FinishReason.LENGTH
STATES = Setting("state", asynchronous=True, checkpoints=HAS_DETACHED_CHECKPOINTS)


def prompt(seed, length):
    return random.Random(seed).choices(range(5), k=length)


def last_block(engine, request, group):
    return engine.manager.get_block_ids(request.request_id)[group][-1]


def set_entry(engine, request, index, block, group=0):
    row = engine.worker.requests[request.request_id].row
    engine.worker.model_runner.block_tables.block_tables[group].gpu[row, index] = block


def assert_stopped(scenario, setting, expected):
    """`expected` are the endings of the scenario's requests, in order."""

    def endings(guard):
        with Engine(setting._replace(guard=guard), StatefulWorker) as engine:
            scenario(engine)
            engine.drain()
            return [client.ending for client in engine.clients.values()]

    with pytest.raises(AssertionError, match="a wrong token got out"):
        endings("off")
    assert endings("abort") == expected
    assert endings("recompute") == [LENGTH] * len(expected)


def test_state_that_is_written_over_anothers_stops_both():
    def scenario(engine):
        victim, writer = engine.add(prompt(0, 5), 8), engine.add(prompt(1, 5), 8)
        engine.add(prompt(2, 5), 8)
        engine.step(2)
        set_entry(engine, writer, 0, last_block(engine, victim, 0))

    assert_stopped(scenario, Setting("state", caching=False), [ERROR, ERROR, LENGTH])


def test_table_that_names_anothers_ring_stops_both():
    with Engine(Setting("full+ring")) as engine:
        victim, other, _ = (engine.add(prompt(seed, 5), 8) for seed in range(3))
        engine.step(2)
        set_entry(engine, victim, 0, last_block(engine, other, 1), group=1)
        engine.drain()
        assert [client.ending for client in engine.clients.values()] == [ERROR, ERROR, LENGTH]


@pytest.mark.parametrize("layout", ["state", "full+state"])
def test_hash_that_maps_to_anothers_state_gives_no_token(layout):
    def scenario(engine):
        for seed in (0, 1):
            engine.add(prompt(seed, 17), 1)
            engine.drain()
        group = layout.count("+")
        cached = [b for b in engine.block_pool.blocks if b.block_hash and int.from_bytes(b.block_hash[-4:]) == group]
        own, others = (block for block in cached if block.block_hash_num_tokens == 16)
        hashes = own.block_hash, others.block_hash
        engine.manager.evict_blocks({own.block_id, others.block_id})
        for block_hash, block in zip(hashes, (others, own), strict=True):
            engine.block_pool._insert_block_hash(block_hash, block, 16)
        engine.add(prompt(0, 17), 2)

    assert_stopped(scenario, Setting(layout), [LENGTH, LENGTH, ERROR])


@with_checkpoints
def test_hit_on_a_sound_checkpoint_passes():
    with Engine(STATES, StatefulWorker) as engine:
        for seed in (1, 2):
            engine.add(prompt(0, 12) + prompt(seed, 2), 4)
            engine.drain()
        assert (engine.worker.checkpoints, engine.worker.hits, engine.violations) == (1, 1, {})


@with_checkpoints
@pytest.mark.parametrize(("layout", "group"), [("state", 0), ("full+state", 0), ("full+state", 1)])
def test_checkpoint_that_is_written_over_anothers_block_stops_both(layout, group):
    def scenario(engine):
        victim = engine.add(prompt(0, 1), 6)
        engine.add(prompt(1, 1), 6)
        engine.step()
        block = last_block(engine, victim, group)
        engine.worker.misdirect = lambda offset, _: (offset, block)
        engine.add(prompt(2, 14), 2)

    assert_stopped(scenario, STATES._replace(layout=layout, asynchronous=False), [ERROR, LENGTH, ERROR])


@with_checkpoints
@pytest.mark.parametrize(
    "misdirect",
    [lambda offset, block: None, lambda offset, block: (offset, 0), lambda offset, block: (offset - 1, block)],
    ids=["left_out", "null_page", "wrong_offset"],
)
def test_checkpoint_that_is_published_but_not_written_serves_no_hit(misdirect):
    """The second request is scheduled before the first one's verdict, and the third after it."""

    def scenario(engine):
        engine.worker.misdirect = misdirect
        for seed in (1, 2, 3):
            engine.add(prompt(0, 12) + prompt(seed, 2), 4)
            engine.step()

    assert_stopped(scenario, STATES, [ERROR, ERROR, LENGTH])


@with_checkpoints
def test_hit_on_a_checkpoint_computed_from_a_bad_read_is_stopped_too():
    def scenario(engine):
        writer = engine.add(prompt(0, 36) + prompt(1, 2), 4)
        engine.step(2)  # The first chunk has run. The second, with the checkpoint, is in flight.
        set_entry(engine, writer, 5, 0)
        engine.add(prompt(0, 36) + prompt(2, 2), 4)

    assert_stopped(scenario, STATES, [ERROR, ERROR])
