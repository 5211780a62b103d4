"""Runs a scenario on an engine, and says what became of its victim."""

from dataclasses import dataclass
from typing import Any

from vllm.v1.engine.llm_engine import LLMEngine

from engine_ext.cli.drill.damage import restore_writes
from engine_ext.cli.drill.faults import Scenario
from engine_ext.cli.traffic import Traffic
from engine_ext.guard.scheduler.scheduler import GuardedScheduler


@dataclass
class Trial:
    traffic: Traffic
    sound_tokens: int  # How many tokens the victim had, returned or in flight, when the fault came.
    rule: str | None = None  # The rule that the guard reported for the victim.
    caught_at: int = 0  # How many tokens the victim had returned by then.

    @property
    def victim(self) -> Any:
        """The victim's last output."""
        return self.traffic.outputs["victim"]

    @property
    def logprobs(self) -> list[float]:
        """The logprob of each token that the victim returned."""
        return [entry[token].logprob for token, entry in zip(self.victim.token_ids, self.victim.logprobs, strict=True)]


def _reported_rule(scheduler: Any, request_id: str) -> str | None:
    """The first rule that the guard has reported for the request."""
    if not isinstance(scheduler, GuardedScheduler):
        return None
    for (reported_id, _, _), rule in scheduler.reported.items():
        if reported_id == request_id:
            return rule
    return None


def run(engine: LLMEngine, scenario: Scenario, faulty: bool) -> Trial:
    """Runs all of the scenario's requests to their end, with its fault or without."""
    if not engine.reset_prefix_cache():
        raise RuntimeError("An earlier fault has left blocks in use.")
    traffic = Traffic(engine)
    try:
        stages = scenario(traffic)
        next(stages)  # This sets the scene.
        victim = traffic.scheduler.requests[traffic.ids["victim"]]
        trial = Trial(traffic, sound_tokens=victim.num_output_tokens + victim.num_output_placeholders)
        if faulty:
            next(stages, None)  # This injects the fault.
        while traffic.is_busy and trial.rule is None:
            trial.caught_at = victim.num_output_tokens
            traffic.step()
            trial.rule = _reported_rule(traffic.scheduler, victim.request_id)
    finally:
        traffic.finish()
        engine.collective_rpc(restore_writes)
    return trial
