"""The workers of an engine on CUDA: each of snug's mixins over vLLM's own class."""

from vllm.v1.worker.gpu_worker import Worker

from engine_ext.guard.worker.worker import GuardedWorker
from engine_ext.handoff.prefill.worker import GuardedPrefillWorker, PrefillWorker
from engine_ext.loading.report import ReportingWorker


class ReportingCudaWorker(ReportingWorker, Worker):
    """With the guard off."""


class GuardedCudaWorker(GuardedWorker, Worker):
    """The default, and a decode pool's."""


class PrefillCudaWorker(PrefillWorker, Worker):
    """A prefill pool's, with the guard off."""


class GuardedPrefillCudaWorker(GuardedPrefillWorker, Worker):
    """A prefill pool's."""
