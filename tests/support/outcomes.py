"""What a fault does to each request, beside a clean run of the same scenario."""

import re

import torch

from engines import Traffic, chosen_logprobs, generate
from faults import PROMPTS, answer_of

NOISE = 0.02  # In a logprob, between batches of different shapes.


def run(llm, scenario, faulty):
    assert llm.reset_prefix_cache()
    traffic = Traffic(llm)
    steps = scenario(traffic)
    next(steps)
    victim = traffic.scheduler.requests[traffic.ids["victim"]]
    traffic.sound_tokens = victim.num_output_tokens + victim.num_output_placeholders
    if faulty:
        next(steps, None)
    traffic.finish()
    return traffic


def same_start(output, clean, noise=NOISE):
    """Whether the output's tokens and their logprobs are the first of the clean run's."""
    count = len(output.token_ids)
    if list(output.token_ids) != list(clean.token_ids[:count]):
        return False
    ours, theirs = (chosen_logprobs(o.token_ids[:count], o.logprobs[:count]) for o in (output, clean))
    return torch.allclose(ours, theirs, atol=noise, rtol=0)


def assert_changes_the_victim(llm, scenario):
    clean, faulty = run(llm, scenario, False).outputs, run(llm, scenario, True).outputs
    assert faulty["victim"].finish_reason == "length"
    assert not same_start(faulty["victim"], clean["victim"])
    assert same_start(faulty["bystander"], clean["bystander"])


def assert_stopped(llm, log, scenario, rule, also_stopped=(), rank=0, noise=NOISE):
    clean = run(llm, scenario, False).outputs
    assert not log.messages
    traffic = run(llm, scenario, True)

    assert traffic.outputs.keys() == clean.keys()
    for name, output in traffic.outputs.items():
        expected = ("error", "snug_cache_guard") if name in ("victim", *also_stopped) else ("length", None)
        assert (output.finish_reason, output.stop_reason) == expected, name
        assert same_start(output, clean[name], noise), name
    assert len(traffic.outputs["victim"].token_ids) == traffic.sound_tokens

    # The whole line is matched, which leaves no room for prompt text.
    line = (
        rf"Cache guard \(abort\): request {traffic.ids['victim']} broke rule '{rule}' on rank {rank}, "
        r"at page \d+ of group 0, position \d+\."
    )
    assert sum(bool(re.fullmatch(line, message)) for message in log.messages) == 1, log.messages
    assert not traffic.has_leaked()
    retry = generate(llm, PROMPTS["victim"], answer_of("victim")).outputs[0]
    assert retry.finish_reason == "length"
    assert same_start(retry, clean["victim"], noise)
