"""The guard in vLLM's engine core, under random traffic and faults. scripts/soak_simulation.py runs it for long."""

import random
from collections import Counter
from unittest import mock

import pytest
import torch
from vllm.v1.core.kv_cache_coordinator import KVCacheCoordinator
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import FinishReason

from engine_ext.guard.metrics import CHECKSUMMED, UNVERIFIED

from rig.engines import on_the_cpu
from rig.simulation import injections
from rig.simulation.engine import OFFLOADS, Engine, Setting
from rig.simulation.machine import FaultyTraffic, SoundTraffic, explore
from rig.simulation.worker import HAS_DETACHED_CHECKPOINTS

pytestmark = on_the_cpu
WRONG_TOKEN = "a wrong token got out"


def prompt(seed, length):
    return random.Random(seed).choices(range(5), k=length)


def endings(engine):
    return [client.ending for client in engine.clients.values()]


def explore_until(machine, events, **attributes):
    """Which examples a seed gives depends on the version of hypothesis, so go on until each event has happened."""
    totals = Counter()
    for number in range(20):
        totals += explore(machine, number, examples=10, **attributes)
        if number and all(totals[event] for event in events):
            return
    pytest.fail(f"Some of {events} never happened: {totals}")


def test_sound_traffic_raises_no_alarm():
    events = ("preemptions", "aborts", "prefix hits", "drafts accepted", "drafts rejected", "blocks loaded", "sleeps")
    explore_until(SoundTraffic, events)
    explore_until(SoundTraffic, ["blocks copied"], fixed={"layout": "full+state"})


def test_checkpoints_of_states_raise_no_alarm():
    events = ["prefix hits", "preemptions"] + ["checkpoints"] * HAS_DETACHED_CHECKPOINTS
    for layout in ("full+state", "state"):
        explore_until(SoundTraffic, events, fixed={"layout": layout, "caching": True, "checkpoints": True})


def test_no_fault_lets_a_wrong_token_out():
    rules = ("owner", "prefix", "stamp", "poison", "overwrite", "checksum")
    explore_until(FaultyTraffic, ("aborted", "recomputed", *(f"rule {rule}" for rule in rules)))


@pytest.mark.parametrize("fault", injections.FAULTS, ids=lambda fault: fault.__name__)
def test_each_fault_gets_a_wrong_token_out_where_the_guard_only_logs(fault):
    needs = {"wrong_state": {"layout": "full+state"}, "offloaded_block_changes": {"offload": "simple"}}
    needs["offloaded_blocks_change_places"] = {"offload": "chunked"}
    setting = Setting(guard="log", **needs.get(fault.__name__, {}))
    with pytest.raises((AssertionError, ExceptionGroup)) as failure:
        explore(FaultyTraffic, 0, examples=20, faults=[fault], setting=lambda *_: setting)
    assert WRONG_TOKEN in str(failure.getrepr())


@pytest.mark.parametrize("index", range(6))
def test_flipped_bit_is_found_within_one_scrub(index):
    with Engine(Setting(guard="log", scrub_steps=10)) as engine:
        requests = [engine.add(prompt(0, 24) + prompt(seed, 1), 40) for seed in (1, 2)]
        engine.step(8 + index)
        engine.worker.blocks[0][1][engine.manager.get_block_ids(requests[0].request_id)[0][index], 2, 1] ^= 1 << 40
        engine.step_unchecked(10)
        assert engine.violations == {"checksum": 2}


@pytest.mark.parametrize("asynchronous", [False, True])
def test_recompute_after_an_overwrite_does_not_excuse_a_flipped_bit_before_it(asynchronous):
    with Engine(Setting(asynchronous=asynchronous, guard="recompute")) as engine:
        engine.may_stream_wrongly = True
        request = engine.add(prompt(0, 20), 12)
        engine.step(3)
        first, _, third, *_ = engine.manager.get_block_ids(request.request_id)[0]
        engine.worker.blocks[0][1][first, 1, 1] ^= 1 << 40
        engine.step(3)
        engine.worker.blocks[0][1][third] = 0
        engine.drain()
        assert (engine.violations, endings(engine)) == ({"overwrite": 1, "checksum": 1}, [FinishReason.ERROR])


@pytest.mark.parametrize("layout", ["full", "window"])
def test_each_block_is_audited_once_and_a_hit_once_more(layout):
    with Engine(Setting(layout)) as engine:
        engine.add(prompt(0, 17), 24)
        engine.drain()
        assert engine.scheduler.guard_counts[CHECKSUMMED] == 10
        if layout == "full":
            engine.add(prompt(0, 17), 24)
            engine.drain()
            assert engine.scheduler.guard_counts[CHECKSUMMED] == 10 + 4 + 10


def test_blocks_computed_from_changed_bytes_leave_the_prefix_cache_though_their_writer_has_gone():
    with Engine(Setting()) as engine:
        writer = engine.add(prompt(0, 13), 20)
        engine.step(4)
        engine.worker.blocks[0][0][engine.manager.get_block_ids(writer.request_id)[0][0], 0] = 0
        engine.may_stream_wrongly = True
        engine.step(8)
        engine.abort(writer.request_id)
        engine.drain()
        engine.may_stream_wrongly = False
        for tokens in (prompt(0, 13), list(writer.all_token_ids)):
            engine.add(tokens, 2)
            engine.drain()
        assert endings(engine) == [FinishReason.ABORT, FinishReason.LENGTH, FinishReason.LENGTH]


@pytest.mark.parametrize("offload", ["", "native"], ids=["hit", "load"])
def test_blocks_computed_from_a_flipped_bit_that_only_their_writer_holds_give_no_token(offload):
    """The reader gets the prompt's first blocks from another request, and the later ones from the running writer."""
    with Engine(Setting(guard="recompute", offload=offload, step_tokens=8)) as engine:
        engine.add(prompt(0, 9), 1)
        engine.drain()
        writer = engine.add(prompt(0, 9) + prompt(1, 16), 40)
        writer.prefix_cache_hit_limit = 0
        writer.skip_reading_prefix_cache = True
        engine.step()
        engine.worker.blocks[0][0][engine.manager.get_block_ids(writer.request_id)[0][0], 0] ^= [1, 0]
        engine.may_stream_wrongly = True
        engine.step(8)
        if offload:
            engine.manager.evict_blocks(set(engine.manager.get_block_ids(writer.request_id)[0]))
        engine.add(prompt(0, 9) + prompt(1, 16), 2)
        engine.drain()
        assert (engine.worker.loads > 0) == bool(offload)
        assert endings(engine) == [FinishReason.LENGTH, FinishReason.ERROR, FinishReason.LENGTH]


def test_flipped_bit_is_found_before_a_pause_lets_the_cache_go():
    with Engine(Setting(guard="recompute", asynchronous=True)) as engine:
        victim = engine.add(prompt(0, 13), 40)
        engine.add(prompt(1, 13), 40)
        engine.step(6)
        engine.worker.blocks[0][0][engine.manager.get_block_ids(victim.request_id)[0][0], 0] ^= [1, 0]
        engine.may_stream_wrongly = True
        engine.step(3)
        engine.scheduler.set_pause_state(PauseState.PAUSED_ALL)
        engine.step(10)  # As vLLM's engine process does, until it has no work.
        assert not engine.is_busy
        assert engine.core.reset_prefix_cache(reset_running_requests=True)
        engine.scheduler.set_pause_state(PauseState.UNPAUSED)
        engine.drain()
        assert endings(engine) == [FinishReason.ERROR, FinishReason.LENGTH]


def test_reset_frees_no_block_of_a_finished_request_that_a_step_in_flight_uses():
    with Engine(Setting(asynchronous=True, offload="simple")) as engine:
        request = engine.add(prompt(0, 6), 20)
        engine.step(3)
        engine.abort(request.request_id)
        assert not engine.core.reset_prefix_cache()
        engine.drain()
        assert engine.core.reset_prefix_cache()


def test_ending_whose_audit_is_dropped_is_an_error():
    """vLLM drops the steps in flight when it recovers from a fault."""
    with Engine(Setting()) as engine:
        request = engine.add(prompt(0, 13), 3)
        while not request.is_finished():
            engine.step()
        engine.scheduler.schedule()
        engine.drain()
        assert endings(engine) == [FinishReason.ERROR]


@pytest.mark.parametrize("offload", OFFLOADS)
class TestStore:
    def filled(self, offload, guard="recompute"):
        engine = Engine(Setting("full+window", asynchronous=True, offload=offload, guard=guard))
        engine.add(prompt(0, 33), 3)
        engine.drain()
        assert engine.core.reset_prefix_cache()
        return engine

    def ask_again(self, engine):
        engine.add(prompt(0, 33), 4)
        engine.drain()
        assert engine.worker.loads
        assert endings(engine) == [FinishReason.LENGTH] * 2

    def test_sound_load_is_verified(self, offload):
        with self.filled(offload) as engine:
            self.ask_again(engine)
            assert (engine.violations, engine.scheduler.guard_counts[UNVERIFIED]) == ({}, 0)

    def test_block_that_returns_with_a_flipped_bit_gives_no_token(self, offload):
        with self.filled(offload) as engine:
            for layers in engine.worker.offloaded.values():
                for layer in layers:
                    layer.view(torch.uint8)[0, 1, 3] ^= 1
            self.ask_again(engine)
            assert engine.violations == {"checksum": 1}

    def test_prompt_of_whole_blocks_is_verified_to_its_end(self, offload):
        with self.filled(offload) as engine:
            engine.add(prompt(0, 32), 4)
            engine.drain()
            assert engine.worker.loads or offload == "simple"  # That one never loads the last block.
            assert (engine.violations, engine.scheduler.guard_counts[UNVERIFIED]) == ({}, 0)

    def test_right_bytes_of_the_wrong_block_give_no_token(self, offload):
        """The connector's own table is wrong, so its orders and the bytes agree with each other."""
        with self.filled(offload) as engine:
            stock = engine.scheduler.connector.build_connector_meta

            def exchange_two(scheduled):
                orders = stock(scheduled)
                if offload == "simple":
                    orders.load_cpu_blocks[:2] = orders.load_cpu_blocks[1::-1]
                for job in () if offload == "simple" else orders.load_jobs.values():
                    job.src_spec.block_ids[:2] = job.src_spec.block_ids[1::-1].copy()
                return orders

            with mock.patch.object(engine.scheduler.connector, "build_connector_meta", exchange_two):
                engine.add(prompt(0, 33), 4)
                engine.step(2)
            engine.drain()
            assert engine.violations == {"prefix": 1}
            assert endings(engine) == [FinishReason.LENGTH] * 2


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("num_steps", [3, 4])
def test_load_never_gets_a_block_whose_audit_is_still_to_come(asynchronous, num_steps):
    """It would overtake the audit. An uncached block that a window has just left is the first to be granted again."""
    with Engine(Setting("full+window", asynchronous, offload="simple", blocks=16, longest=56)) as engine:
        engine.add(prompt(0, 25), 1)
        engine.drain()
        assert engine.core.reset_prefix_cache()
        engine.add(prompt(1, 40), 4)
        engine.step(num_steps - 1)
        engine.add(prompt(0, 25), 4)
        engine.drain()
        assert engine.worker.loads
        assert (engine.violations, endings(engine)) == ({}, [FinishReason.LENGTH] * 3)


@pytest.mark.parametrize("num_steps", [1, 2, 3])
def test_load_never_gets_a_block_whose_earlier_load_is_still_to_be_checked(num_steps):
    """A request that is aborted during its load lets its blocks go as soon as the load ends."""
    with Engine(Setting(asynchronous=True, offload="simple", blocks=20, longest=56)) as engine:
        for number in (0, 1):
            engine.add(prompt(number, 25), 1)
            engine.drain()
        assert engine.core.reset_prefix_cache()
        engine.add(prompt(2, 3), 20)
        aborted = engine.add(prompt(0, 25), 4)
        engine.step(1)
        engine.abort(aborted.request_id)
        engine.step(num_steps)
        engine.add(prompt(1, 25), 4)
        engine.drain()
        assert engine.worker.loads == 12
        assert not engine.violations


def test_block_freed_early_and_filled_by_two_requests_does_not_stop_the_engine():
    with Engine(Setting(asynchronous=True)) as engine:
        victim = engine.add(prompt(0, 3), 8)
        engine.step()
        engine.block_pool.free_blocks(engine.manager.get_blocks(victim.request_id).blocks[0], evict_first=True)
        engine.add(prompt(1, 9), 2)
        engine.drain()
        assert endings(engine) == [FinishReason.ERROR] * 2


class TestPublicFailures:
    """Each undoes the upstream fix, or needs no help. Unguarded, a wrong token gets out."""

    def replay(self, scenario, setting, rule, happens_once=True):
        with Engine(setting._replace(guard="off")) as engine, pytest.raises(AssertionError, match=WRONG_TOKEN):
            scenario(engine)
        with Engine(setting) as engine:
            scenario(engine)
            assert rule in engine.violations
            assert FinishReason.ERROR in endings(engine)
        with Engine(setting._replace(guard="recompute")) as engine:
            scenario(engine)
            assert (FinishReason.ERROR not in endings(engine)) == happens_once

    def offload(self, engine, tokens):
        engine.add(tokens, 3)
        engine.drain()
        assert engine.core.reset_prefix_cache()

    def test_finished_requests_step_in_flight_overwrites_the_next_owner(self):
        """vllm#45357: its blocks are freed at once, and a load lands in one before the step writes there."""

        def scenario(engine):
            self.offload(engine, prompt(0, 25))
            finishing = engine.add(prompt(1, 6), 20)
            engine.step(3)
            with mock.patch.object(engine.scheduler, "_request_blocks_can_be_freed", return_value=True):
                engine.abort(finishing.request_id)
            engine.add(prompt(0, 25), 4)
            engine.drain()

        setting = Setting(asynchronous=True, offload="simple")
        self.replay(scenario, setting._replace(checksums=False), "race")
        with Engine(setting) as engine:  # With checksums, the blocks wait for their audit, so there is no race.
            scenario(engine)
            assert not engine.violations

    def test_window_block_is_loaded_over_while_a_step_still_reads_it(self):
        """vllm#47728: blocks are freed by the tokens scheduled, not by those that have run."""

        def scenario(engine):
            self.offload(engine, prompt(0, 25))
            engine.add(prompt(1, 40), 4)
            with frees_too_early(engine):
                engine.step(2)
                engine.add(prompt(0, 25), 4)
                engine.drain()

        setting = Setting("full+window", asynchronous=True, offload="simple", blocks=16, longest=56)
        self.replay(scenario, setting._replace(checksums=False), "race")
        with Engine(setting) as engine:
            scenario(engine)
            assert not engine.violations

    def test_window_block_is_reused_after_drafts_were_rejected(self):
        """vllm#47728 again: the rejections move the window back onto a block that has been freed."""

        def scenario(engine):
            with frees_too_early(engine):
                engine.add(prompt(0, 12), 50)
                for seed in range(1, 30):
                    engine.add(prompt(seed, 8), 1)
                    engine.step()
                engine.drain()

        self.replay(scenario, Setting("window", asynchronous=True, drafts=3, caching=False), "owner", False)

    def test_store_returns_the_null_block_as_part_of_a_window(self):
        """vLLM stores a chunk of two blocks whole, though the window of a prefix hit starts at the second."""

        def scenario(engine):
            engine.add(prompt(0, 25), 1)
            engine.drain()
            engine.scheduler.connector.reset_cache()
            engine.add(prompt(0, 25), 1)
            self.offload(engine, prompt(0, 9))
            engine.add(prompt(0, 17), 4)
            engine.drain()

        self.replay(scenario, Setting("full+window", offload="chunked"), "prefix")

    def test_preemption_leaves_a_hash_on_an_unwritten_block(self):
        """vllm#43569, which vLLM 0.35 still has: a request is scheduled, and then preempted in the same step."""

        def scenario(engine):
            engine.scheduler.scheduler_config.long_prefill_token_threshold = 8
            engine.scheduler.scheduler_reserve_full_isl = False
            engine.add(prompt(0, 48), 2, priority=1)
            engine.add(prompt(1, 1), 1, priority=1)
            engine.step()
            engine.add(prompt(2, 32), 1, priority=0)
            engine.drain()

        self.replay(scenario, Setting(policy="priority", blocks=18, longest=64), "stamp")

    def test_offloaded_block_comes_back_different(self):
        """vllm#45704: the store read the block before the step had written it."""

        def scenario(engine):
            self.offload(engine, prompt(0, 25))
            engine.worker.offloaded[min(engine.worker.offloaded)][1][0, 2:] = 0
            engine.add(prompt(0, 25), 4)
            engine.drain()

        self.replay(scenario, Setting(asynchronous=True, offload="simple"), "checksum")


def frees_too_early(engine):
    def remove(coordinator, request_id, processed, *args, **kwargs):
        ahead = engine.scheduler.requests[request_id].num_in_flight_tokens
        stock(coordinator, request_id, processed + ahead, *args, **kwargs)

    stock = KVCacheCoordinator.remove_skipped_blocks
    return mock.patch.object(KVCacheCoordinator, "remove_skipped_blocks", remove)
