"""The workers of an engine on the CPU that has asked for snug: each of snug's mixins over the platform's class."""

from engine_ext.cpu.worker import SnugCpuWorker
from engine_ext.guard.worker.worker import GuardedWorker
from engine_ext.handoff.prefill.worker import GuardedPrefillWorker, PrefillWorker
from engine_ext.loading.report import ReportingWorker


class ReportingCpuWorker(ReportingWorker, SnugCpuWorker):
    """With the guard off."""


class GuardedCpuWorker(GuardedWorker, SnugCpuWorker):
    """The default, and a decode pool's."""


class PrefillCpuWorker(PrefillWorker, SnugCpuWorker):
    """A prefill pool's, with the guard off."""


class GuardedPrefillCpuWorker(GuardedPrefillWorker, SnugCpuWorker):
    """A prefill pool's."""
