"""Seeded requests that share prefixes, fork, stop early and are aborted. None of it is a fault."""

import random

from vllm import SamplingParams

from rig.engines import Traffic
from rig.models.checkpoints import random_tokens


def mixed_traffic(llm, seed, arrivals, longest=40):
    """Returns how often a running request was preempted, was aborted, and had hit the prefix cache."""
    traffic, rng = Traffic(llm), random.Random(seed)
    prefixes = [random_tokens(seed + i, length) for i, length in enumerate((16, 40, 64))]
    seen, aborted = set(), set()
    for i in range(arrivals):
        prompt = rng.choice(prefixes) + random_tokens(1000 + i, rng.choice((0, 1, 7, 30)))
        params = SamplingParams(
            n=rng.choice((1, 1, 3)), max_tokens=rng.randint(1, longest), seed=i, stop_token_ids=[5, 6]
        )
        traffic.add(str(i), prompt, params)
        for _ in range(rng.randint(0, 5)):
            traffic.step()
            seen.update(traffic.scheduler.running)
        if rng.random() < 0.2:
            aborted.add(name := str(rng.randint(max(i - 3, 0), i)))
            traffic.engine.abort_request([name])
    outputs = traffic.finish()
    assert {outputs[str(i)].finish_reason for i in range(arrivals) if str(i) not in aborted} <= {"stop", "length"}
    assert not traffic.has_leaked()
    assert not list(traffic.scheduler.ledger.holdings())
    return (
        sum(request.num_preemptions for request in seen),
        sum(request.status.name == "FINISHED_ABORTED" for request in seen),
        traffic.cached_tokens,
    )
