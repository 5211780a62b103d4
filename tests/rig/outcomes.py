"""What a fault does to each request, beside a clean run of the same scenario."""

import re

import torch

from engine_ext.cli.drill.faults import answer_of, prompt_of
from engine_ext.cli.drill.trial import run
from quant_methods.kernels.simd import amx

from rig.engines import chosen_logprobs, generate, scheduler_of

# In a logprob, between batches of different shapes. With AMX, the shape decides whether INT4 weights round to BF16.
NOISE = 0.04 if amx.USABLE else 0.02


def same_start(output, clean, noise=NOISE, count=None):
    """Whether the output's tokens and their logprobs are the first of the clean run's."""
    count = len(output.token_ids) if count is None else count
    if list(output.token_ids[:count]) != list(clean.token_ids[:count]):
        return False
    ours, theirs = (chosen_logprobs(o.token_ids[:count], o.logprobs[:count]) for o in (output, clean))
    return torch.allclose(ours, theirs, atol=noise, rtol=0)


def assert_changes_the_victim(llm, scenario):
    clean, faulty = (run(llm.llm_engine, scenario, faulty).traffic.outputs for faulty in (False, True))
    assert faulty["victim"].finish_reason == "length"
    assert not same_start(faulty["victim"], clean["victim"])
    assert same_start(faulty["bystander"], clean["bystander"])


def _assert_handled(llm, log, scenario, rule, rank, noise, aborted):
    """Returns the faulty run."""
    clean = run(llm.llm_engine, scenario, False).traffic.outputs
    assert not log.messages
    trial = run(llm.llm_engine, scenario, True)
    traffic = trial.traffic

    assert traffic.outputs.keys() == clean.keys()
    for name, output in traffic.outputs.items():
        expected = ("error", "snug_cache_guard") if name in aborted else ("length", None)
        assert (output.finish_reason, output.stop_reason) == expected, name
        assert name in aborted or len(output.token_ids) == len(clean[name].token_ids), name
        assert same_start(output, clean[name], noise, trial.sound_tokens if name == "victim" in aborted else None), name

    # The whole line is matched, which leaves no room for prompt text.
    line = (
        rf"Cache guard \({traffic.scheduler.options.guard}\): request {traffic.ids['victim']} broke rule '{rule}' "
        rf"on rank {rank}, at block \d+ of group \d, position \d+\."
    )
    assert sum(bool(re.fullmatch(line, message)) for message in log.messages) == 1, log.messages
    assert not traffic.has_leaked()
    prompt = prompt_of("victim", traffic.block_size)
    retry = generate(llm, prompt, answer_of(prompt)).outputs[0]
    assert retry.finish_reason == "length"
    assert same_start(retry, clean["victim"], noise)
    return trial


def assert_caught(llm, log, scenario, rule, also_stopped=(), needs_audit=False, rank=0, noise=NOISE):
    """Under "recompute", every request ends as in the clean run, unless it may have returned a wrong token."""
    if needs_audit or scheduler_of(llm).options.guard == "abort":
        trial = _assert_handled(llm, log, scenario, rule, rank, noise, ("victim", *also_stopped))
        assert len(trial.victim.token_ids) == trial.sound_tokens or needs_audit
    else:
        _assert_handled(llm, log, scenario, rule, rank, noise, ())
