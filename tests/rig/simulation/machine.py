"""Hypothesis state machines over the simulation: one of sound traffic, and one that also injects faults."""

import random
from collections import Counter

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import FinishReason

from engine_ext.guard.metrics import ABORTED, RECOMPUTED

from rig.simulation.engine import LAYOUTS, OFFLOADS, Engine, Setting
from rig.simulation.injections import FAULTS
from rig.simulation.worker import VOCABULARY

_SEEDS = st.integers(0, 1 << 16)


def random_setting(rng, **fixed):
    caching, layout = rng.random() < 0.85, fixed.get("layout") or rng.choice(LAYOUTS)
    chosen = {
        "layout": layout,
        "asynchronous": rng.random() < 0.6,
        "drafts": rng.choice((0, 3)),
        "caching": caching,
        "offload": rng.choice(OFFLOADS)
        if caching and "full" in layout and "ring" not in layout and rng.random() < 0.5
        else "",
        "blocks": rng.choice((22, 22, 32)) + 6 * ("recent" in layout),  # Its blocks are half as long.
        "memory": rng.choice(("LBHNC", "BLHNC")),
        "checkpoints": caching and "state" in layout and rng.random() < 0.5,
    }
    return Setting(**chosen | fixed)


class SoundTraffic(RuleBasedStateMachine):
    """The engine itself checks each token that a client receives."""

    totals: Counter
    fixed = ()  # Pairs of a setting's field and its value.
    engine = None
    has_its_own_process = False

    def setting(self, rng):
        return random_setting(rng, scrub_steps=rng.choice((9, 10**6)), **dict(self.fixed))

    @initialize(number=_SEEDS)
    def start(self, number):
        self.rng = rng = random.Random(number)
        self.engine, self.requests = Engine(self.setting(rng)), []
        # Two stems differ in their first token alone, so that only a hash tells their later blocks apart.
        stem = rng.choices(range(VOCABULARY), k=40)
        self.stems = [stem, [(stem[0] + 1) % VOCABULARY, *stem[1:]], rng.choices(range(VOCABULARY), k=40)]
        for _ in range(3):
            self.arrive(rng.randrange(3), rng.randint(0, 40), rng.randint(1, 9), rng.randint(1, 24), 0)

    @rule(
        stem=st.integers(0, 2),
        shared=st.integers(0, 40),
        own=st.integers(1, 9),
        count=st.integers(1, 24),
        salt=st.sampled_from((0, 0, 7)),
    )
    def arrive(self, stem, shared, own, count, salt):
        prompt = self.stems[stem][:shared] + self.rng.choices(range(VOCABULARY), k=own)
        self.requests.append(self.engine.add(prompt, count, salt))

    @rule(which=_SEEDS, count=st.integers(1, 12))
    def follow_up(self, which, count):
        """The same prompt again, with what it has been answered so far."""
        earlier = list(self.engine.clients.values())[which % len(self.engine.clients)]
        self.requests.append(self.engine.add((earlier.prompt + earlier.received)[:60], count, earlier.salt))

    @rule(count=st.integers(1, 4))
    def step(self, count):
        self.engine.step(count)

    @rule(count=st.integers(5, 30))
    def run(self, count):
        self.engine.step(count)

    @rule(which=_SEEDS)
    def abort(self, which):
        if names := [name for name, client in self.engine.clients.items() if client.ending is None]:
            self.engine.abort(names[which % len(names)])

    @rule(which=_SEEDS)
    def sleep_or_reset(self, which):
        """As vLLM's sleep does: every request is preempted, the prefix cache is reset, and the bytes are lost."""
        engine = self.engine
        if which % 4 == 0 and not engine.setting.offload:
            engine.scheduler.set_pause_state(PauseState.PAUSED_ALL)
            if self.has_its_own_process or which % 8:
                engine.step(2000)  # An engine in its own process first steps until it has no work.
            assert engine.core.reset_prefix_cache(reset_running_requests=True)
            engine.scheduler.set_pause_state(PauseState.UNPAUSED)
            for queued in list(engine.core.model_executor.device):
                queued.result()
            for cache in engine.worker.model_runner.kv_caches:
                cache.fill_(1)
            self.totals["sleeps"] += 1
        elif which % 4 == 1:
            self.totals["resets"] += engine.core.reset_prefix_cache()

    @invariant()
    def raises_no_alarm(self):
        if not self.engine.worker.copied_a_copy:
            assert not self.engine.violations
            assert not self.engine.worker.wrong_reads

    def teardown(self):
        if (engine := self.engine) is not None:
            with engine:
                engine.drain()
                self.raises_no_alarm()
            self.totals.update(
                {
                    "steps": engine.steps,
                    "requests": len(self.requests),
                    "preemptions": sum(request.num_preemptions for request in self.requests),
                    "aborts": sum(client.ending == FinishReason.ABORT for client in engine.clients.values()),
                    "drafts accepted": engine.worker.drafts_accepted,
                    "drafts rejected": engine.worker.drafts_rejected,
                    "blocks copied": engine.worker.copies,
                    "runs in which vLLM copied a copy": int(engine.worker.copied_a_copy),
                    "checkpoints": engine.worker.checkpoints,
                    "blocks loaded": engine.worker.loads,
                    "prefix hits": engine.worker.hits,
                }
            )


class FaultyTraffic(SoundTraffic):
    """A fault counts if a request first reads a wrong slot soon after. Before the first, an alarm is still false."""

    faults, injected = FAULTS, False
    has_its_own_process = True  # Without one, a sleep loses the last audit, as docs/guard.md says.

    def setting(self, rng):
        return random_setting(rng, **{"guard": rng.choice(("abort", "recompute"))} | dict(self.fixed))

    @rule(number=_SEEDS)
    def inject(self, number):
        engine, rng = self.engine, random.Random(number)
        while len(engine.scheduler.requests) < 4:
            self.follow_up(rng.getrandbits(16), rng.randint(3, 8))
        engine.step(rng.randint(0, 3))
        while len(engine.scheduler.requests) > 6:
            engine.step()
        # A second fault could destroy the only evidence of the first, so a request meets one at a time.
        while any(client.is_going_wrong for client in engine.clients.values()):
            engine.step()
        self.follow_up(rng.getrandbits(16), 4)
        fault, wrong_reads, self.injected = rng.choice(self.faults), engine.worker.wrong_reads, True
        fault(engine, rng)
        for _ in range(2):
            self.follow_up(rng.getrandbits(16), 2)
        engine.step(6)
        if engine.worker.wrong_reads > wrong_reads:
            self.totals.update(("faults", fault.__name__))

    @rule(number=_SEEDS)
    def inject_several(self, number):
        for offset in range(4):
            self.inject(number + (offset << 16))

    @invariant()
    def raises_no_alarm(self):
        if not self.injected:
            super().raises_no_alarm()

    def teardown(self):
        super().teardown()
        if self.engine is not None:
            counts = self.engine.scheduler.guard_counts
            self.totals.update({"aborted": counts[ABORTED], "recomputed": counts[RECOMPUTED]})
            self.totals.update({f"rule {name}": count for name, count in self.engine.violations.items()})


def explore(machine, number, examples, **attributes):
    """Returns counts of what happened. A failure is raised with its steps, unshrunk."""
    counted = seed(number)(type(machine.__name__, (machine,), {"totals": Counter(), **attributes}))
    chosen = settings(
        max_examples=examples,
        stateful_step_count=60,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(counted, settings=chosen)
    return counted.totals
