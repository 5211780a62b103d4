"""A guarded CPU worker's runner."""

from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from engine_ext.guard.worker.runner import RecordingRunner


class RecordingCpuRunner(RecordingRunner, StandaloneCPUModelRunner):
    pass
