"""Checks whole engines that run on snug's Triton kernels, with random weights."""

import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.metrics.reader import Counter

from engine_ext.cli.drill.faults import FAULTS, NEW_TOKENS, add
from engine_ext.plugin import register
from engine_ext.tuning.probe import probing
from gpu_checks import features
from gpu_checks.features import INT4_CACHE, SNUG_KERNELS
from gpu_checks.plan import Model, Suite
from gpu_checks.report import GpuReport

from rig.engines import TINY, Traffic, fits_of, rounding_of, scheduler_of, score, start
from rig.logs import listening
from rig.models.checkpoints import add_mtp_layer, random_tokens, save_tiny
from rig.models.int4_cache import assert_rounds_as_documented
from rig.outcomes import assert_caught
from rig.sound_traffic import mixed_traffic
from rig.tolerances import assert_agrees

_LIMITS = TINY | {"kv_cache_memory_bytes": 64 << 20, "max_model_len": 1024, "async_scheduling": True}
_REHEARSAL_LIMITS = _LIMITS | {"max_num_seqs": 4, "max_model_len": 144}


def _save_checkpoint(model: Model, folder: str) -> str:
    """Random weights, at the model's own widths."""
    experts = model.experts
    attention = model.attention
    sizes = {
        "hidden_size": experts.hidden,
        "moe_intermediate_size": experts.intermediate,
        "num_experts_per_tok": experts.topk,
        "num_attention_heads": attention.heads,
        "head_dim": attention.row - attention.size,
    }
    if attention.is_mla:
        sizes |= {"n_routed_experts": experts.experts, "num_key_value_heads": attention.heads}
    else:
        sizes |= {"num_experts": experts.experts, "num_key_value_heads": attention.kv_heads}
    edit = add_mtp_layer if attention.is_mla else None
    return save_tiny(Path(folder), model.family, edit=edit, device="cuda", **(sizes | model.sizes))


def _which_steps_wait(llm: Any, num_steps: int, meddle: Callable[[], Any] | None = None) -> list[bool]:
    """For each step of two new requests, whether the host waited for the device."""
    assert llm.reset_prefix_cache()
    traffic = Traffic(llm)
    add(traffic, "victim", "neighbour")
    with probing(llm, head_start_ms=100, meddle=meddle) as steps:
        traffic.step(num_steps)
    traffic.engine.abort_request(list(traffic.ids))
    traffic.finish()
    return [step.waited for step in steps]


def _wait_for_the_device() -> None:
    torch.ones((), device="cuda").item()


class Checks:
    """The checks of one model. Each public method starts an engine of its own."""

    def __init__(self, report: GpuReport, plan: Suite, name: str, checkpoint: str) -> None:
        self.report = report
        self.name = name
        self.checkpoint = checkpoint
        self.rehearsal = plan.rehearsal
        self.is_mla = plan.models[name].attention.is_mla
        self.limits = _REHEARSAL_LIMITS if plan.rehearsal else _LIMITS
        self.logprob_error = 0.0  # The largest mean error so far.

    def under_graphs(self) -> None:
        with start(self.checkpoint, SNUG_KERNELS, self.limits) as llm:
            graph_class = torch.cuda.CUDAGraph
            with mock.patch.object(graph_class, "replay", autospec=True, side_effect=graph_class.replay) as replay:
                self._check_logprobs(llm, "under graphs")
            with self.attempt("graphs and async scheduling are on"):
                assert replay.call_count
                assert isinstance(scheduler_of(llm), AsyncScheduler)
            self._check_no_step_waits(llm)
            self._check_faults(llm)

    def under_speculation(self) -> None:
        """The drafter is an MTP layer, or the same checkpoint without INT4. It is often right and sometimes wrong."""
        drafter = {"method": "mtp"} if self.is_mla else {"method": "draft_model", "model": self.checkpoint}
        arguments = {"speculative_config": drafter | {"num_speculative_tokens": 2}, "disable_log_stats": False}
        arrivals, longest = (3, 10) if self.rehearsal else (30, 40)
        with start(self.checkpoint, SNUG_KERNELS, self.limits, **arguments) as llm:
            self._check_logprobs(llm, "under speculation")
            with self.attempt("speculation raises no alarm"), listening() as log:
                mixed_traffic(llm, 1, arrivals, longest)
                counts = {metric.name: metric.value for metric in llm.get_metrics() if isinstance(metric, Counter)}
                assert 0 < counts["vllm:spec_decode_num_accepted_tokens"] < counts["vllm:spec_decode_num_draft_tokens"]
                assert not log.messages, log.text

    def under_pressure(self) -> None:
        """With a cache so small that requests are preempted, sound traffic raises no alarm."""
        limits = self.limits | {"num_gpu_blocks_override": 18, "max_model_len": 144, "max_num_batched_tokens": 40}
        arrivals, longest = (3, 4) if self.rehearsal else (60, 40)
        with start(self.checkpoint, SNUG_KERNELS, limits) as llm, listening() as log:
            events = mixed_traffic(llm, 1, arrivals, longest)
            assert self.rehearsal or all(events), f"preemptions, aborts and prefix hits were {events}"
            assert not log.messages, log.text

    def with_the_4_bit_cache(self) -> None:
        """Under graphs. It is in FP16, in which it can be told from an engine that rounds otherwise."""
        prompt_length, num_new_tokens, arrivals, longest = (120, 8, 3, 4) if self.rehearsal else (300, 400, 60, 200)
        with start(self.checkpoint, {"experts": "keep"}, self.limits | INT4_CACHE, dtype="float16") as llm:
            with listening() as log:
                tokens, logprobs = score(llm, random_tokens(0, prompt_length), num_new_tokens)
                mixed_traffic(llm, 1, arrivals, longest)
            assert not log.messages, log.text
            assert_rounds_as_documented(self.checkpoint, tokens, logprobs, fits_of(llm)[0], torch.float16, "cuda")

    def on_vllms_experts(self) -> None:
        """On a GPU, this engine also has vLLM's extensible cache, which a rehearsal cannot map."""
        limits = self.limits
        if not self.rehearsal:
            limits = limits | {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.3}
        with start(self.checkpoint, SNUG_KERNELS | {"expert_kernels": "stock"}, limits) as llm:
            self._check_logprobs(llm, "on vLLM's INT4 kernel")

    def attempt(self, claim: str) -> AbstractContextManager[None]:
        self.report.say(f"{self.name}: {claim}")
        return self.report.attempt(f"{self.name}: {claim}")

    def _prompt_length(self) -> int:
        """The prompt is one chunk for MLA, whose prefill reads it unrounded, and several chunks otherwise."""
        if self.rehearsal:
            return 36
        return 120 if self.is_mla else 300

    def _check_logprobs(self, llm: Any, setting: str) -> None:
        prompt = random_tokens(0, self._prompt_length())
        num_new_tokens = 8 if self.rehearsal else 400
        num_unrounded = len(prompt) if self.is_mla else 0
        with self.attempt(f"logprobs agree with transformers, {setting}"):
            tokens, logprobs = score(llm, prompt, num_new_tokens)
            error = assert_agrees(
                self.checkpoint,
                tokens,
                logprobs,
                group_size=32,
                scales=rounding_of(llm),
                fresh=num_unrounded,
                device="cuda",
            )
            self.report.add("Logprobs", {"model": self.name, "setting": setting, "error in millinats": 1e3 * error})
            self.logprob_error = max(self.logprob_error, error)

    def _check_no_step_waits(self, llm: Any) -> None:
        with self.attempt("no step waits for the device"):
            # This first round also compiles what the traffic needs, which could pass for a wait in the second.
            assert all(_which_steps_wait(llm, 3, meddle=_wait_for_the_device)), "the probe missed a wait"
            waits = _which_steps_wait(llm, NEW_TOKENS)
            if self.is_mla:
                waits = waits[1:]  # MLA's prefill is not snug's, and may wait.
            assert waits
            assert not any(waits), waits

    def _check_faults(self, llm: Any) -> None:
        # A token may choose another expert in another batch, which moves its logprob by many mean errors.
        noise = 20 * self.logprob_error
        names = list(FAULTS)
        if self.rehearsal:
            names = names[::8]
        for name in names:
            fault = FAULTS[name]
            with self.attempt(f"the guard stops {name}"), listening() as log:
                assert_caught(llm, log, fault.scenario, fault.rule, fault.also_stopped, fault.needs_audit, noise=noise)


def check(report: GpuReport, plan: Suite) -> None:
    register()  # A clone need not be installed, so vLLM may not find the plugin itself.
    for name, model in plan.models.items():
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = _save_checkpoint(model, folder)
            checks = Checks(report, plan, name, checkpoint)
            with checks.attempt("under graphs"):
                checks.under_graphs()
            with checks.attempt("under speculation"):
                checks.under_speculation()
            with checks.attempt("under pressure"):
                checks.under_pressure()
            with checks.attempt("with the 4-bit cache"):
                checks.with_the_4_bit_cache()
            features.measure(report, plan, name, checkpoint)
            with checks.attempt("on vLLM's experts"):
                checks.on_vllms_experts()
