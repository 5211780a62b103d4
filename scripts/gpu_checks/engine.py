"""Whole engines on snug's Triton kernels, with random weights: are they right?"""

import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from engine_ext.cli.drill.faults import FAULTS, NEW_TOKENS, add
from engine_ext.plugin import register
from gpu_checks import features
from gpu_checks.features import OURS
from gpu_checks.plan import Model, Plan
from gpu_checks.probe import probing
from gpu_checks.report import Report

from rig.engines import TINY, Traffic, scheduler_of, score, start
from rig.logs import listening
from rig.models.checkpoints import add_mtp_layer, random_tokens, save_tiny
from rig.outcomes import assert_stopped
from rig.sound_traffic import mixed_traffic
from rig.tolerances import assert_agrees

_LIMITS = TINY | {"kv_cache_memory_bytes": 64 << 20, "max_model_len": 1024, "async_scheduling": True}


def _save(model: Model, folder: str) -> str:
    experts, attention = model.experts, model.attention
    sizes = {
        "hidden_size": experts.hidden,
        "moe_intermediate_size": experts.intermediate,
        "n_routed_experts" if attention.is_mla else "num_experts": experts.experts,
        "num_experts_per_tok": experts.topk,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.heads if attention.is_mla else attention.kv_heads,
        "head_dim": attention.row - attention.size,
    }
    edit = add_mtp_layer if attention.is_mla else None
    return save_tiny(Path(folder), model.family, edit=edit, device="cuda", **sizes | model.sizes)


class Checks:
    def __init__(self, report: Report, plan: Plan, name: str, checkpoint: str) -> None:
        self.report, self.plan, self.name, self.checkpoint = report, plan, name, checkpoint
        self.is_mla = plan.models[name].attention.is_mla
        self.limits = _LIMITS | ({"max_num_seqs": 4, "max_model_len": 144} if plan.rehearsal else {})
        self.error = 0.0  # The largest mean error in a logprob so far.

    def attempt(self, claim: str) -> Any:
        self.report.say(f"{self.name}: {claim}")
        return self.report.attempt(f"{self.name}: {claim}")

    def logprobs(self, llm: Any, setting: str) -> None:
        """The prompt is one chunk for MLA, whose prefill reads it unrounded, and several otherwise."""
        prompt = random_tokens(0, 36 if self.plan.rehearsal else 120 if self.is_mla else 300)
        with self.attempt(f"logprobs agree with transformers, {setting}"):
            found = score(llm, prompt, 8 if self.plan.rehearsal else 400)
            error = assert_agrees(
                self.checkpoint, *found, 32, (1.0, 1.0), fresh=len(prompt) * self.is_mla, device="cuda"
            )
            self.report.add("Logprobs", {"model": self.name, "setting": setting, "error in millinats": 1e3 * error})
            self.error = max(self.error, error)

    def under_graphs(self) -> None:
        with start(self.checkpoint, OURS | {"scrub_seconds": 1e-3}, self.limits) as llm:
            graph = torch.cuda.CUDAGraph
            with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
                self.logprobs(llm, "under graphs")
            with self.attempt("graphs and async scheduling are on"):
                assert replay.call_count
                assert "AsyncScheduler" in type(scheduler_of(llm)).__name__
            self._no_waits(llm)
            for fault in list(FAULTS)[:: 9 if self.plan.rehearsal else 1]:
                with self.attempt(f"the guard stops {fault}"), listening() as log:
                    # A token may choose another expert in another batch, which moves it by many mean errors.
                    assert_stopped(llm, log, *FAULTS[fault], noise=20 * self.error)

    def _no_waits(self, llm: Any) -> None:
        def waits(steps: int, **options: Any) -> list[bool]:
            traffic = Traffic(llm)
            add(traffic, "victim", "neighbour")
            with probing(llm, 100, **options) as found:
                traffic.step(steps)
            traffic.engine.abort_request(list(traffic.ids))
            traffic.finish()
            return [step.waited for step in found]

        with self.attempt("no step waits for the device"):
            assert llm.reset_prefix_cache()
            # This also compiles what the traffic needs, which could pass for a wait.
            assert all(waits(3, meddle=lambda: torch.ones((), device="cuda").item())), "the probe missed a wait"
            assert llm.reset_prefix_cache()
            found = waits(NEW_TOKENS)[self.is_mla :]  # MLA's prefill is not snug's, and may wait.
            assert found
            assert not any(found), found

    def under_speculation(self) -> None:
        """The drafter is an MTP layer, or the same checkpoint without INT4. It is often right and sometimes wrong."""
        drafter = {"method": "mtp"} if self.is_mla else {"method": "draft_model", "model": self.checkpoint}
        speculation = drafter | {"num_speculative_tokens": 2}
        with start(self.checkpoint, OURS, self.limits, speculative_config=speculation, disable_log_stats=False) as llm:
            self.logprobs(llm, "under speculation")
            with self.attempt("speculation raises no alarm"), listening() as log:
                mixed_traffic(llm, 1, *((3, 10) if self.plan.rehearsal else (30, 40)))
                counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
                assert 0 < counts["vllm:spec_decode_num_accepted_tokens"] < counts["vllm:spec_decode_num_draft_tokens"]
                assert not log.messages, log.text

    def under_pressure(self) -> None:
        limits = self.limits | {"num_gpu_blocks_override": 18, "max_model_len": 144, "max_num_batched_tokens": 40}
        with start(self.checkpoint, OURS, limits) as llm, listening() as log:
            events = mixed_traffic(llm, 1, *((3, 4) if self.plan.rehearsal else (60, 40)))
            assert self.plan.rehearsal or all(events), f"preemptions, aborts and prefix hits were {events}"
            assert not log.messages, log.text

    def on_vllms_experts(self) -> None:
        """On a GPU, this engine also has vLLM's extensible cache, which a rehearsal cannot map."""
        sizing = {} if self.plan.rehearsal else {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.3}
        with start(self.checkpoint, OURS | {"expert_kernels": "stock"}, self.limits | sizing) as llm:
            self.logprobs(llm, "on vLLM's INT4 kernel")


def check(report: Report, plan: Plan) -> None:
    register()  # A clone need not be installed.
    for name, model in plan.models.items():
        with tempfile.TemporaryDirectory() as folder:
            checks = Checks(report, plan, name, _save(model, folder))
            for part in (checks.under_graphs, checks.under_speculation, checks.under_pressure):
                with checks.attempt(part.__name__.replace("_", " ")):
                    part()
            features.measure(report, plan, name, checks.checkpoint)
            with checks.attempt("on vLLM's experts"):
                checks.on_vllms_experts()
