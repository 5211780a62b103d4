"""Runs a rank's self-check, once the cache exists and before anything is captured."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.model_loader import DefaultModelLoader, RunaiModelStreamerLoader, get_model_loader

from engine_ext.extend.requested import has_flag
from engine_ext.loading.kernels_in_use import backend_name
from engine_ext.loading.self_check.attention import check_attention, one_of_each_kind
from engine_ext.loading.self_check.experts import Sample, check_experts, refuse_zeros, sampling
from engine_ext.loading.self_check.outcomes import Outcome, Unchecked
from engine_ext.loading.worker import LoadingWorker

logger = init_logger("vllm.snug")


class CheckingWorker(LoadingWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._expert_samples: dict[str, Sample] = {}
        self.check_outcomes: list[Outcome] = []
        self.unchecked: dict[str, str] = {}  # For each kernel that was not checked, why not.
        self._check_seconds = 0.0

    def _checks_itself(self) -> bool:
        return self.options.self_check and has_flag(self.vllm_config)

    def load_model(self, **kwargs: Any) -> None:
        if not self._checks_itself():
            return super().load_model(**kwargs)
        with sampling() as samples:
            super().load_model(**kwargs)
        load_config = self.vllm_config.load_config
        for name, sample in samples.items():
            # Other loaders may lay out random weights, and then write another engine's over them.
            if isinstance(get_model_loader(load_config), DefaultModelLoader | RunaiModelStreamerLoader):
                refuse_zeros(sample)  # During the check, the other ranks would wait for one that had raised.
                self._expert_samples[name] = sample
            else:
                self.unchecked[name] = f"--load-format is {load_config.load_format}"

    @torch.inference_mode()
    def check_kernels(self) -> list[Outcome]:
        """The engine's core calls it on every rank. It returns the mismatches."""
        if not self._checks_itself():
            return []
        started = time.perf_counter()
        config = self.vllm_config
        runner = self.model_runner
        samples, self._expert_samples = self._expert_samples, {}
        checks = [
            (backend_name(layer), functools.partial(check_attention, runner, layer))
            for layer in one_of_each_kind(self.get_model())
        ]
        for name, sample in samples.items():
            checks.append((name, functools.partial(check_experts, config, name, sample, self.device)))

        with set_current_vllm_config(config), torch.compiler.set_stance("force_eager"):
            for name, check in checks:
                self._run_check(name, check)
        self._check_seconds = time.perf_counter() - started
        return [outcome for outcome in self.check_outcomes if outcome.is_mismatch]

    def _run_check(self, name: str, check: Callable[[], list[Outcome]]) -> None:
        """A check calls a layer outside the model, which a backend may not allow. That says nothing of its sums."""
        if self.vllm_config.offload_config.prefetch.offload_group_size:
            self.unchecked[name] = "offloaded weights are in place only during a step"
            return
        try:
            self.check_outcomes += check()
        except Unchecked as reason:
            self.unchecked[name] = str(reason)
        except Exception as error:
            self.unchecked[name] = f"the check raised {type(error).__name__}"
            logger.warning("snug could not check %s, and serves with it unchecked.", name, exc_info=True)

    def check_status(self) -> str:
        if not self._checks_itself():
            return "off"
        return "partial" if self.unchecked else "passed"

    def describe_check(self) -> str:
        """Its line of the start-up message."""
        if not self._checks_itself():
            return "off"
        errors: dict[str, float] = {}
        for outcome in self.check_outcomes:
            errors[outcome.kernel] = max(outcome.error, errors.get(outcome.kernel, 0))
        clauses = [f"{kernel} within {error:.1%} of torch" for kernel, error in errors.items()]
        clauses += [f"not {kernel}, because {reason}" for kernel, reason in self.unchecked.items()]
        return f"{'; '.join(clauses) or 'nothing to check'} ({self._check_seconds:.1f} s)"
