"""Runs a scenario on an engine, and says what became of its victim."""

from dataclasses import dataclass
from typing import Any

from vllm.v1.engine.llm_engine import LLMEngine

from engine_ext.cli.drill.damage import restore_writes
from engine_ext.cli.drill.faults import Scenario
from engine_ext.cli.drill.traffic import Traffic


@dataclass
class Trial:
    traffic: Traffic
    sound_tokens: int  # The victim's, returned or in flight, when the fault came.
    rule: str | None = None  # What the guard reported for the victim, and how many tokens that had returned by then.
    caught_at: int = 0

    @property
    def victim(self) -> Any:
        return self.traffic.outputs["victim"]

    @property
    def logprobs(self) -> list[float]:
        return [entry[token].logprob for token, entry in zip(self.victim.token_ids, self.victim.logprobs, strict=True)]


def run(engine: LLMEngine, scenario: Scenario, faulty: bool) -> Trial:
    if not engine.reset_prefix_cache():
        raise RuntimeError("An earlier fault has left blocks in use.")
    traffic = Traffic(engine)
    try:
        steps = scenario(traffic)
        next(steps)
        victim = traffic.scheduler.requests[traffic.ids["victim"]]
        trial = Trial(traffic, victim.num_output_tokens + victim.num_output_placeholders)
        if faulty:
            next(steps, None)
        while traffic.is_busy and trial.rule is None:
            trial.caught_at = victim.num_output_tokens
            traffic.step()
            reported = getattr(traffic.scheduler, "reported", {})
            trial.rule = next((rule for key, rule in reported.items() if key[0] == victim.request_id), None)
    finally:
        traffic.finish()
        engine.collective_rpc(restore_writes)
    return trial
